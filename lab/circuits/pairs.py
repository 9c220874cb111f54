"""Prompt pairs, and which token of one prompt stands for which token of the other."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lab.errors import InputError, for_each
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.checks import whole
from lab.hooks.model import Model

Place = str | int | range
"""A piece of a prompt's text, a token index, or a range of token indices."""
Span = Place | tuple[Place, Place]
"""One place for both prompts of a pair, or the clean prompt's place and the corrupt prompt's."""
Spans = Mapping[str, Span | list[Span]]
"""By name: one span for all pairs, or a list with one for each pair."""


class TokenLink(NamedTuple):
    """The base prompt's token at one position gets the activation of the source prompt's token at another."""

    base: int
    source: int


TokenLinks = tuple[TokenLink, ...]


class AlignedPair(NamedTuple):
    """Two prompts, and which of their tokens correspond. When denoising, the base is the corrupt prompt."""

    number: int
    base: Tokens
    """The prompt whose run is patched."""
    source: Tokens
    """The prompt whose activations are patched in."""
    columns: list[TokenLinks]
    """The tokens of each position or span. Tokens before the prompts' first difference are left out."""


def tokenize_all(model: Model, prompts: Iterable[Input], noun: str) -> list[Tokens]:
    """Tokenise each prompt up to where its answer starts. A chat that ends in a reply is read as a prefill."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"the {noun}s are a list; put a single one in brackets")
    tokens = for_each(noun, list(prompts), lambda prompt: _up_to_answer(model, prompt))
    if not tokens:
        raise InputError(f"there are no {noun}s")
    return tokens


def _up_to_answer(model: Model, prompt: Input) -> Tokens:
    """Close a think block that the chat template opens, or the metric would read the first token of the reasoning."""
    tokens = model.tokenize(prompt)
    opened = tokens.opened()
    encoder = model.chat
    way_to_answer = encoder.way_to_answer(opened.ids)
    may_start_reasoning = encoder.thinking == "on" and not way_to_answer and not tokens.reply
    if may_start_reasoning and encoder.ends_in_generation_prompt(opened.ids):
        raise InputError(
            "thinking is switched on, so the next token would start the reasoning and not the answer. "
            "Load the model with thinking off, or end the chat with the start of a reply"
        )
    return opened.answered(way_to_answer).opened()


def describe_unequal_pair(clean: Sequence[Tokens], corrupt: Sequence[Tokens]) -> str | None:
    """Name the first pair whose two prompts differ in length, if there is one."""
    for number, (first, second) in enumerate(zip(clean, corrupt, strict=True), start=1):
        if len(first.ids) != len(second.ids):
            return f"pair {number} has {len(first.ids)} clean tokens and {len(second.ids)} corrupt tokens"
    return None


def require_one_length(clean: Sequence[Tokens], corrupt: Sequence[Tokens]) -> None:
    """Refuse prompts that differ in length, within a pair or between pairs."""
    cause = describe_unequal_pair(clean, corrupt)
    for number, tokens in enumerate(clean, start=1):
        if cause is None and len(tokens.ids) != len(clean[0].ids):
            cause = f"pair {number} has {len(tokens.ids)} tokens and pair 1 has {len(clean[0].ids)}"
    if cause:
        raise InputError(f"{cause}, so their positions do not line up. Patch by named spans, or by head")


def make_pairs(
    clean: Sequence[Tokens], corrupt: Sequence[Tokens], spans: Spans | None, direction: str
) -> list[AlignedPair]:
    """Line up the tokens of each pair. Each span is a column of the grid, or without `spans` each position is."""
    spans_by_name = None if spans is None else _spans_by_pair(spans, len(clean))

    def make(number: int) -> AlignedPair:
        # A column lists (clean position, corrupt position) for each of its tokens.
        if spans_by_name is None:
            columns = [[(position, position)] for position in range(len(clean[number].ids))]
        else:
            columns = [
                _line_up(name, span_by_pair[number], clean[number], corrupt[number])
                for name, span_by_pair in spans_by_name.items()
            ]
        if direction == "noise":
            return _pair(number, clean[number], corrupt[number], columns)
        swapped = [[(in_corrupt, in_clean) for in_clean, in_corrupt in column] for column in columns]
        return _pair(number, corrupt[number], clean[number], swapped)

    return for_each("pair", range(len(clean)), make)


def _pair(number: int, base: Tokens, source: Tokens, columns: list[list[tuple[int, int]]]) -> AlignedPair:
    """Make a pair. A token of the prompts' common start has the same activation in both, so it needs no patch."""
    common_start = common_length(base.ids, source.ids)

    def can_differ(link: TokenLink) -> bool:
        return link.base != link.source or link.base >= common_start

    linked_columns = []
    for column in columns:
        links = [TokenLink(*positions) for positions in column]
        linked_columns.append(tuple(filter(can_differ, links)))
    return AlignedPair(number, base, source, linked_columns)


def _spans_by_pair(spans: Spans, n_pairs: int) -> dict[str, list[Any]]:
    """Give each name a list with one span for each pair."""
    if not isinstance(spans, Mapping) or not spans:
        raise InputError('spans maps each name to a place, such as {"subject": "Mary", "last": -1}')
    by_pair = {}
    for name, span in spans.items():
        listed = span.tolist() if isinstance(span, np.ndarray) else span
        by_pair[name] = listed if isinstance(listed, list) else [span] * n_pairs
        if len(by_pair[name]) != n_pairs:
            raise InputError(f"the span {name!r} lists {len(by_pair[name])} places, but there are {n_pairs} pairs")
    return by_pair


def _line_up(name: str, span: Any, clean: Tokens, corrupt: Tokens) -> list[tuple[int, int]]:
    """Pair up a span's tokens. Unequal spans line up at their ends, since a phrase's last token has seen all of it."""
    places = span if isinstance(span, tuple) else (span, span)
    if len(places) != 2:
        raise InputError(f"the span {name!r} is a tuple, so it must hold a clean place and a corrupt place")
    in_clean = _indices(places[0], clean, f"the span {name!r} in the clean prompt")
    in_corrupt = _indices(places[1], corrupt, f"the span {name!r} in the corrupt prompt")
    count = min(len(in_clean), len(in_corrupt))
    return list(zip(in_clean[-count:], in_corrupt[-count:], strict=True))


def _indices(place: Any, tokens: Tokens, what: str) -> list[int]:
    """Give the token indices of a text, an index or a range. `what` names it in an error."""
    if isinstance(place, str):
        count = "".join(tokens.pieces).count(place) if place else 0
        if count == 0:
            raise InputError(f"{what}: {place!r} does not occur")
        if count > 1:
            raise InputError(f"{what}: {place!r} occurs more than once; give a longer text, or token indices")
        return tokens.find(place)
    length = len(tokens.ids)
    indices = list(place) if isinstance(place, range) else [whole(place, what)]
    if not indices or not all(-length <= index < length for index in indices):
        raise InputError(f"{what} is {place}, but that prompt has tokens 0 to {length - 1}")
    return sorted({index % length for index in indices})
