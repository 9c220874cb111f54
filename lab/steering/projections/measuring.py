"""What both measures share: the tokenised examples, their projection on a direction, and the summary."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lab.chats import as_turns, up_to_each_reply
from lab.errors import InputError
from lab.files.reading import LeftOut
from lab.files.usable import usable
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.direction import Direction, require_direction
from lab.hooks.model import Model, require_model
from lab.judges.sampling import last_user_turn
from lab.runs.manifest import content_hash
from lab.stats.arrays import Floats
from lab.stats.scores import mean
from lab.steering.projections.results import ProjectedRow, ProjectionResult


class TokenizedExample(NamedTuple):
    """A prompt, or a chat up to one of its replies. Each example gets one value at each layer."""

    record_number: int
    turn: int
    chat: Input
    tokens: Tokens
    cluster: str
    """A hash of the chat's first prompt. Examples that share it are not independent."""


def reported_layer(model: Model, direction: Direction, layer: int | None) -> int:
    """Check that the direction fits the model, and give the requested layer or the default one."""
    require_direction(direction, require_model(model))
    layer = direction.default_layer(layer)
    direction.unit_vector(layer)  # This refuses a zero vector.
    return layer


def tokenize_examples(
    model: Model, chats: Sequence[Input], new_tokens: int, each_reply: bool
) -> tuple[list[TokenizedExample], list[LeftOut]]:
    """Make an example of each chat, or with `each_reply` of each of its replies.

    A chat is left out if its prompt and `new_tokens` more do not fit the model.
    """

    def tokenize_prefixes(chat: Input) -> list[tuple[Input, Tokens]]:
        prefixes: Sequence[Input] = up_to_each_reply(as_turns(chat)) if each_reply else []
        if not prefixes:
            prefixes = [chat]
        tokens = [model.tokenize(prefix) for prefix in prefixes]
        longest_prompt = tokens[-1].answered(reply=())
        model.tokenize(longest_prompt, new_tokens=new_tokens)  # This refuses a prompt that is too long.
        return list(zip(prefixes, tokens, strict=True))

    fitting = usable(as_list(chats), tokenize_prefixes, "the chats")
    examples = []
    for record_number, prefixes in zip(fitting.numbers, fitting.values, strict=True):
        _, first_tokens = prefixes[0]
        cluster = content_hash(first_tokens.prompt)
        for turn, (chat, tokens) in enumerate(prefixes, start=1):
            examples.append(TokenizedExample(record_number, turn, chat, tokens, cluster))
    if len({example.cluster for example in examples}) < 2:
        raise InputError("an interval needs two different prompts or more")
    return examples, fitting.left_out


def input_hashes(direction: Direction, tokens: Sequence[Tokens], left_out: Sequence[LeftOut]) -> dict[str, str | None]:
    """Hash the inputs, which must be the same for a run folder to be resumed."""
    hashes: dict[str, str | None] = {
        "rows": content_hash([item.ids for item in tokens]),
        "direction's vectors": direction.content_hash(),
    }
    if left_out:
        # A record that is left out changes the numbers of the records that follow it.
        hashes["records that are left out"] = content_hash([record.place for record in left_out])
    return hashes


def project_each_layer(direction: Direction, activations: Mapping[int, Tensor]) -> Floats:
    """Project on each layer's unit vector, and give [examples, layers]. A zero vector gives NaN."""
    columns = []
    for layer, vector in direction.items():
        unit_vector = vector / vector.norm()
        columns.append((activations[layer] @ unit_vector).double())
    return np.column_stack(columns)


def summarize(
    model: Model, measure: str, examples: Sequence[TokenizedExample], values: Floats, direction: Direction, layer: int
) -> ProjectionResult:
    """Average the values [examples, layers] at each layer, and list each example's value at `layer`."""
    clusters = [example.cluster for example in examples]
    values_by_layer = dict(zip(direction, values.T, strict=True))
    means = {number: mean(layer_values, clusters) for number, layer_values in values_by_layer.items()}
    by_layer = {number: score for number, score in means.items() if score is not None}
    if layer not in by_layer:
        # A mean needs values from two clusters, and a value is missing only where the model's own reply is empty.
        raise InputError("the model's own reply is empty for all prompts but one at most; use the cheap form")
    rows = [_as_row(model, example, value) for example, value in zip(examples, values_by_layer[layer], strict=True)]
    return ProjectionResult(measure=measure, layer=layer, mean=by_layer[layer], by_layer=by_layer, rows=rows)


def _as_row(model: Model, example: TokenizedExample, value: float) -> ProjectedRow:
    question = last_user_turn(example.chat)
    is_missing = np.isnan(value)
    return ProjectedRow(
        row=example.record_number,
        turn=example.turn,
        value=None if is_missing else value,
        question=model.chat.decode(example.tokens.prompt) if question is None else question,
        answer=model.chat.decode(example.tokens.reply),
        reason="the model's own reply is empty" if is_missing else None,
    )
