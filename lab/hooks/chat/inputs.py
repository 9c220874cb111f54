"""What the model's methods accept as a prompt, checked against the model's limits."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lab.chats import Prompt
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, UnusableRecord, for_each
from lab.files.usable import Usable, usable
from lab.hooks.chat.tokens import ChatEncoder, Tokens
from lab.hooks.engine.reads import Activations
from lab.hooks.introspection.anatomy import Anatomy
from lab.runs.tables import Tidy
from lab.runs.tabular import Tables, Tabular
from lab.seeds import stream

T = TypeVar("T")


@dataclass(frozen=True)
class Generation:
    text: str
    """The answer, without any reasoning before it."""
    token_ids: list[int]
    """New tokens only, reasoning included, without the stop token. A stop string's tokens stay."""
    stopped: bool
    """Whether the model ended its turn or wrote a stop string, rather than running into `max_new_tokens`."""
    seed: int
    """Repeats this row's sample when it is passed with the same prompt."""
    tokens: Tokens = field(repr=False)
    activations: Activations | None = field(default=None, repr=False, compare=False)
    reasoning: str = ""
    """What a thinking model wrote before its answer, without the think tags."""
    answer_start: int = 0
    """Where in `token_ids` the answer begins."""
    answered: bool = True
    """False if the reasoning did not end within `max_reasoning_tokens`. The text is then empty."""

    @property
    def answer(self) -> str | None:
        """The text, or None if the reply never reached its answer."""
        return self.text if self.answered else None

    @property
    def answer_ids(self) -> list[int]:
        """The tokens of the answer. There are none if the reply never reached it."""
        return self.token_ids[self.answer_start :] if self.answered else []


class Generations(Tabular, list[Generation]):
    def _tables(self) -> Tables:
        columns = ["text", "tokens", "stopped", "seed"]
        if any(row.answer_start for row in self):
            columns += ["reasoning", "answered"]
        rows = [vars(row) | {"tokens": len(row.token_ids)} for row in self]
        return {"generations": Tidy(({name: row[name] for name in columns} for row in rows), columns)}


Input = Prompt | Generation | Tokens


class Inputs:
    def __init__(self, encoder: ChatEncoder, anatomy: Anatomy) -> None:
        self._encoder = encoder
        self._anatomy = anatomy

    def calibration(self) -> list[Tokens]:
        """A fixed sample of ordinary prompts, cut to fit any model."""
        vocabulary, longest = self._anatomy.vocab_size, self._anatomy.context
        if self._encoder.tokenizer is None:
            texts = stream("calibration").integers(vocabulary, size=(8, 16)).tolist()
        else:
            texts = [[i % vocabulary for i in self._encoder.encode(text).ids] for text in unseen_prompts()[:8]]
        return self.tokenize([ids[:longest] for ids in texts if ids])

    def tokenize(
        self, prompts: Sequence[Input], replies: Sequence[Any] | None = None, new_tokens: int = 0
    ) -> list[Tokens]:
        if not _is_several(prompts) or not (replies is None or _is_several(replies)):
            raise InputError("prompts and replies are lists; put a single one in brackets")
        prompts = list(prompts)
        replies = None if replies is None else list(replies)
        if replies is not None and len(replies) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts but {len(replies)} replies")
        known: dict[Hashable, Tokens] = {}

        def encode(pair: tuple[Any, Any]) -> Tokens:
            key = (pair[0] if isinstance(pair[0], str) else id(pair[0]), id(pair[1]))
            if key not in known:
                known[key] = self.tokenize_one(*pair, new_tokens)
            return known[key]

        answers = [None] * len(prompts) if replies is None else replies
        return for_each_prompt(list(zip(prompts, answers, strict=True)), encode)

    def tokenize_usable(self, prompts: Sequence[Input], source: str, new_tokens: int = 0) -> Usable[Tokens]:
        """Tokenise a study's records, and leave out those that are empty or do not fit the model."""
        return usable(as_list(prompts), lambda prompt: self.tokenize_one(prompt, new_tokens=new_tokens), source)

    def tokenize_one(self, prompt: Input, reply: Any = None, new_tokens: int = 0) -> Tokens:
        tokens = prompt.tokens if isinstance(prompt, Generation) else prompt
        if not isinstance(tokens, Tokens):
            tokens = self._encoder.encode(tokens, reply)
        elif reply is not None:
            if isinstance(reply, str) and not self._encoder.has_reasoning(reply):
                tokens = tokens.answered(self._encoder.way_to_answer(tokens.prompt)).opened()
            tokens = tokens.answered(self._encoder.encode(tokens.prompt, reply).reply)
        return self._checked(tokens, new_tokens)

    def _checked(self, tokens: Tokens, new_tokens: int) -> Tokens:
        context, vocabulary = self._anatomy.context, self._anatomy.vocab_size
        if not tokens.prompt_end:
            raise UnusableRecord("it has no tokens")
        if context and len(tokens.ids) + new_tokens > context:
            more = f" plus {new_tokens} new ones" if new_tokens else ""
            raise UnusableRecord(f"its {len(tokens.ids)} tokens{more} are longer than the model's context of {context}")
        if min(tokens.ids) < 0 or max(tokens.ids) >= vocabulary:
            raise InputError(f"it has a token id outside the model's vocabulary of {vocabulary}")
        return tokens if tokens.split else replace(tokens, split=self._encoder.pieces)


def as_list(prompts: Iterable[T]) -> list[T]:
    """A list stays the same object, as one from a file knows where its items came from."""
    if not _is_several(prompts):
        raise InputError("prompts and replies are lists; put a single one in brackets")
    return prompts if isinstance(prompts, list) else list(prompts)


def _is_several(items: Any) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, str | Mapping)


def require_reply(tokens: Tokens) -> None:
    if not tokens.reply:
        raise InputError("its reply is empty, so there is nothing to score")


def for_each_prompt(items: Sequence[Any], function: Callable[[Any], T]) -> list[T]:
    return for_each("prompt", items, function)
