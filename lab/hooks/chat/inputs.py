"""Tokenises whatever the model's methods accept as a prompt, and checks it against the model's limits."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lab.chats import Prompt
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, UnusableRecord, for_each
from lab.files.usable import Usable, usable
from lab.hooks.activations import Activations
from lab.hooks.chat.tokens import ChatEncoder, Tokens
from lab.hooks.introspection.anatomy import Anatomy
from lab.runs.tables import TidyTable
from lab.runs.tabular import Tables, Tabular
from lab.seeds import seeded_rng

T = TypeVar("T")
# Default norms and means come from this sample, so a change here would change stored results.
_CALIBRATION_PROMPTS = 8
# A model without a tokenizer gets random ids instead, this many for each prompt.
_RANDOM_CALIBRATION_TOKENS = 16


@dataclass(frozen=True)
class Generation:
    """One reply from `Model.generate`. Pass it as a prompt to read or score the very same tokens.

    Args:
        text: The answer, without any reasoning before it.
        token_ids: The new tokens, including any reasoning. A stop token is left out, but a stop string's tokens stay.
        stopped: Whether the model ended its turn or wrote a stop string, and did not run into `max_new_tokens`.
        seed: The seed that repeats this sample when it is passed with the same prompt.
        tokens: The prompt and the reply together.
        activations: What was read during generation, if `layers` was given.
        reasoning: What a thinking model wrote before its answer, without the think tags.
        answer_start: The index in `token_ids` at which the answer begins.
        answered: False if the reasoning did not end within `max_reasoning_tokens`. The text is then empty.

    Example:
        reply = model.generate(["Name a fruit."])[0]
        activations = model.capture([reply], layers=[12], at="mean_response")
    """

    text: str
    token_ids: list[int]
    stopped: bool
    seed: int
    tokens: Tokens = field(repr=False)
    activations: Activations | None = field(default=None, repr=False, compare=False)
    reasoning: str = ""
    answer_start: int = 0
    answered: bool = True

    @property
    def answer(self) -> str | None:
        """The text, or None if the reply never reached its answer."""
        return self.text if self.answered else None

    @property
    def answer_ids(self) -> list[int]:
        """The tokens of the answer. There are none if the reply never reached it."""
        return self.token_ids[self.answer_start :] if self.answered else []


class Generations(Tabular, list[Generation]):
    """A list of replies that can also show itself as a table."""

    def _tables(self) -> Tables:
        columns = ["text", "tokens", "stopped", "seed"]
        if any(generation.answer_start for generation in self):
            columns += ["reasoning", "answered"]
        rows = []
        for generation in self:
            values = vars(generation) | {"tokens": len(generation.token_ids)}
            rows.append({name: values[name] for name in columns})
        return {"generations": TidyTable(rows, columns)}


Input = Prompt | Generation | Tokens


class Inputs:
    """Turns a call's prompts into `Tokens` that fit one model's context and vocabulary."""

    def __init__(self, encoder: ChatEncoder, anatomy: Anatomy) -> None:
        self._encoder = encoder
        self._anatomy = anatomy

    def calibration(self) -> list[Tokens]:
        """Give a fixed sample of ordinary prompts, made to fit any model's context and vocabulary."""
        vocab_size = self._anatomy.vocab_size
        if self._encoder.tokenizer is None:
            shape = (_CALIBRATION_PROMPTS, _RANDOM_CALIBRATION_TOKENS)
            prompts = seeded_rng("calibration").integers(vocab_size, size=shape).tolist()
        else:
            texts = unseen_prompts()[:_CALIBRATION_PROMPTS]
            prompts = [[token % vocab_size for token in self._encoder.encode(text).ids] for text in texts]
        return self.tokenize([ids[: self._anatomy.context] for ids in prompts if ids])

    def tokenize(
        self, prompts: Sequence[Input], replies: Sequence[Any] | None = None, new_tokens: int = 0
    ) -> list[Tokens]:
        """Tokenise every prompt, with its reply if there is one, and leave room for `new_tokens` more."""
        if not _is_several(prompts) or not (replies is None or _is_several(replies)):
            raise InputError("prompts and replies are lists; put a single one in brackets")
        prompts = list(prompts)
        replies = [None] * len(prompts) if replies is None else list(replies)
        if len(replies) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts but {len(replies)} replies")
        # A sweep repeats its prompts many times, so each is tokenised only once.
        tokens_by_key: dict[Hashable, Tokens] = {}

        def tokenize_once(pair: tuple[Any, Any]) -> Tokens:
            prompt, reply = pair
            key = (prompt if isinstance(prompt, str) else id(prompt), id(reply))
            if key not in tokens_by_key:
                tokens_by_key[key] = self.tokenize_one(prompt, reply, new_tokens)
            return tokens_by_key[key]

        return for_each_prompt(list(zip(prompts, replies, strict=True)), tokenize_once)

    def tokenize_usable(self, prompts: Sequence[Input], source: str, new_tokens: int = 0) -> Usable[Tokens]:
        """Tokenise a study's records, and leave out those that are empty or do not fit the model."""
        return usable(as_list(prompts), lambda prompt: self.tokenize_one(prompt, new_tokens=new_tokens), source)

    def tokenize_one(self, prompt: Input, reply: Any = None, new_tokens: int = 0) -> Tokens:
        """Tokenise one prompt. If it is already tokenised, `reply` takes the place of any reply that it has."""
        tokens = prompt.tokens if isinstance(prompt, Generation) else prompt
        if not isinstance(tokens, Tokens):
            tokens = self._encoder.encode(tokens, reply)
        elif reply is not None:
            if isinstance(reply, str) and not self._encoder.has_reasoning(reply):
                # A reply without reasoning is an answer, so the prompt must first close any think block.
                tokens = tokens.answered(self._encoder.way_to_answer(tokens.prompt)).opened()
            tokens = tokens.answered(self._encoder.encode(tokens.prompt, reply).reply)
        return self._checked(tokens, new_tokens)

    def _checked(self, tokens: Tokens, new_tokens: int) -> Tokens:
        context = self._anatomy.context
        vocab_size = self._anatomy.vocab_size
        if not tokens.prompt_end:
            raise UnusableRecord("it has no tokens")
        if context and len(tokens.ids) + new_tokens > context:
            more = f" plus {new_tokens} new ones" if new_tokens else ""
            raise UnusableRecord(f"its {len(tokens.ids)} tokens{more} are longer than the model's context of {context}")
        if min(tokens.ids) < 0 or max(tokens.ids) >= vocab_size:
            raise InputError(f"it has a token id outside the model's vocabulary of {vocab_size}")
        return tokens if tokens.split else replace(tokens, split=self._encoder.pieces)


def as_list(prompts: Iterable[T]) -> list[T]:
    """Give the prompts as a list. A list stays the same object, as one from a file knows where its items came from."""
    if not _is_several(prompts):
        raise InputError("prompts and replies are lists; put a single one in brackets")
    return prompts if isinstance(prompts, list) else list(prompts)


def _is_several(items: Any) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, str | Mapping)


def require_reply(tokens: Tokens) -> None:
    if not tokens.reply:
        raise InputError("its reply is empty, so there is nothing to score")


def for_each_prompt(items: Sequence[Any], function: Callable[[Any], T]) -> list[T]:
    """Apply a function to each item. An error names the prompt at fault."""
    return for_each("prompt", items, function)
