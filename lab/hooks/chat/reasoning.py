"""Tells a thinking model's reasoning from its answer, token by token."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from lab.hooks.chat.stop_strings import StopStrings

# This many tokens hold the generation prompt of any usual template, so that most prompts need not be decoded whole.
_TAIL_TOKENS = 32
_CHANNEL_TAG = re.compile(r"<\|\w+\|>")


class ReasoningTags(NamedTuple):
    """The tags around a think block."""

    start: str
    end: str

    @property
    def uses_channels(self) -> bool:
        """Whether the format has channels, as in gpt-oss. It has no start tag, and all before `end` is reasoning."""
        return not self.start

    def text_before(self, text: str) -> str:
        """Cut a text at the first of these tags."""
        return text.partition(self.start)[0].partition(self.end)[0]


KNOWN_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("[THINK]", "[/THINK]"),  # Mistral
    ReasoningTags("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningTags("<seed:think>", "</seed:think>"),  # Seed-OSS
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
)


def channel_tags(answer_header: str) -> ReasoningTags | None:
    """Return the tags of a format with channels, if what a template writes before an answer names a channel."""
    if not _CHANNEL_TAG.search(answer_header):
        return None
    return ReasoningTags("", answer_header.strip())


class ReplyFormat:
    """How one model marks the parts of its replies."""

    def __init__(self, tokenizer: Any, header: str, tags: Sequence[ReasoningTags]) -> None:
        """Take the `header` with which the chat template opens the assistant's turn, which may be empty."""
        self.tags = tuple(tags)
        self._tokenizer = tokenizer
        self._header = header
        self._pieces: dict[int, str] = {}

    def decode(self, ids: Sequence[int], with_tags: bool = False) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(list(ids), skip_special_tokens=not with_tags)

    def piece(self, token: int) -> str:
        """Give one token's text, even if it is a special token."""
        if token not in self._pieces:
            self._pieces[token] = self.decode([token], with_tags=True)
        return self._pieces[token]

    def open_tags(self, prompt: Sequence[int]) -> ReasoningTags | None:
        """Return the tags of the reasoning block that the prompt ends in, if it ends in one."""
        tail = self.decode(prompt[-_TAIL_TOKENS:], with_tags=True)
        for tags in self.tags:
            if tags.start and tail.rstrip().endswith(tags.start):
                return tags
        if not self._header:
            return None
        if self._header not in tail:
            tail = self.decode(prompt, with_tags=True)
        _, header, turn = tail.rpartition(self._header)
        if header:
            for tags in self.tags:
                if turn.lstrip().startswith(tags.start) and tags.end not in turn:
                    return tags
        return None

    def reasoning_text(self, ids: Sequence[int], tags: ReasoningTags) -> str:
        """Decode a reasoning block without its tags."""
        text = self.decode(ids, with_tags=True).partition(tags.end)[0].strip()
        if not tags.uses_channels:
            return text.removeprefix(tags.start).strip()
        # With channels, each message follows a header such as `<|channel|>analysis<|message|>`.
        message_tag = _CHANNEL_TAG.findall(tags.end)[-1]
        messages = text.split(message_tag)[1:]
        if not messages:
            return _CHANNEL_TAG.sub("", text).strip()
        return "\n".join(_CHANNEL_TAG.split(message)[0].strip() for message in messages)


class _Phase(Enum):
    UNDECIDED = auto()
    """Nothing has been written, or only what may still turn into a tag."""
    REASONING = auto()
    GAP = auto()
    """The reasoning has ended, and only whitespace has followed."""
    ANSWER = auto()


class ReplyLimits(NamedTuple):
    """The most tokens that each part of a reply may take."""

    answer_tokens: int
    reasoning_tokens: int


class ReplyParser:
    """Follows one reply as it grows, and says when it has used up its tokens or met a stop string."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        open_tags: ReasoningTags | None,
        limits: ReplyLimits,
        stop: StopStrings | None = None,
    ) -> None:
        """Start an empty reply. `open_tags` are those of the think block that the prompt has opened, if it has."""
        self.ids: list[int] = []
        self.met_stop_string = False
        self._stop = stop
        self._format = reply_format
        self._limits = limits
        self._tags = open_tags
        self._phase = _Phase.REASONING if open_tags else _Phase.UNDECIDED
        self._pending = ""
        """The latest text, as far back as a tag could reach."""
        self._answer_start = 0
        self._shared_token_prefix = ""
        """The part of the answer's first token that comes before the answer."""

    @property
    def answer_start(self) -> int:
        """The number of tokens before the answer."""
        return len(self.ids) if self._phase in (_Phase.REASONING, _Phase.GAP) else self._answer_start

    @property
    def is_full(self) -> bool:
        """Whether the reply has used up its tokens. Reasoning past its own limit takes from the answer's tokens."""
        allowed_reasoning = min(self.answer_start, self._limits.reasoning_tokens)
        return len(self.ids) >= allowed_reasoning + self._limits.answer_tokens

    @property
    def is_done(self) -> bool:
        return self.met_stop_string or self.is_full

    def add(self, token: int) -> None:
        """Take the reply's next token."""
        self.ids.append(token)
        was_answering = self._phase is _Phase.ANSWER
        if not was_answering:
            self._follow_phase(token)
        if self._stop is None or self._phase is not _Phase.ANSWER:
            return
        # Opening whitespace might have led to a think tag, so it is searched only once the answer has begun.
        if not was_answering or self._stop.may_end(self.ids):
            self.met_stop_string = self.stop_position() is not None

    def stop_position(self) -> int | None:
        """Return where the first stop string starts in the answer, if the answer holds one."""
        if self._stop is None:
            return None
        return self._stop.find(self._uncut_answer(), self.ids[self.answer_start :])

    def _follow_phase(self, token: int) -> None:
        piece = self._format.piece(token)
        self._pending += piece
        if self._phase is _Phase.UNDECIDED:
            self._look_for_start()
        if self._phase is _Phase.REASONING:
            self._look_for_end()
        if self._phase is _Phase.GAP and self._pending.strip():
            self._phase = _Phase.ANSWER
            self._answer_start = len(self.ids) - 1
            # One token can hold both the end of the tag and the start of the answer.
            self._shared_token_prefix = piece.removesuffix(self._pending.lstrip())

    def reached_answer(self, stopped: bool) -> bool:
        """Say whether the finished reply has an answer.

        An answer that too much reasoning has cut short does not count, because a judge would see only part of it.
        """
        if self._phase is _Phase.REASONING:
            return False
        if stopped:
            return True
        return self._phase is not _Phase.GAP and self._answer_start <= self._limits.reasoning_tokens

    def answer(self) -> str:
        """Give the answer's text, up to the first stop string."""
        return self._uncut_answer()[: self.stop_position()]

    def _uncut_answer(self) -> str:
        text = self._format.decode(self.ids[self.answer_start :])
        if self._tags is None:
            return text
        return text.removeprefix(self._shared_token_prefix).lstrip()

    def reasoning(self) -> str:
        """Give the reasoning's text, without its tags."""
        if self._tags is None:
            return ""
        n_tokens = self.answer_start
        if self._shared_token_prefix.strip():
            n_tokens += 1
        return self._format.reasoning_text(self.ids[:n_tokens], self._tags)

    def _look_for_start(self) -> None:
        text = self._pending.lstrip()
        paired = [tags for tags in self._format.tags if not tags.uses_channels]
        for tags in paired:
            # Some models skip their reasoning by writing the end tag alone.
            if text.startswith((tags.start, tags.end)):
                self._tags = tags
                self._phase = _Phase.REASONING
                return
        may_become_a_tag = any(tag.startswith(text) for tags in paired for tag in tags)
        if not may_become_a_tag:
            self._phase = _Phase.ANSWER

    def _look_for_end(self) -> None:
        assert self._tags is not None
        _, end_tag, after = self._pending.partition(self._tags.end)
        if end_tag:
            self._phase = _Phase.GAP
            self._pending = after
        else:
            self._pending = self._pending[-len(self._tags.end) :]
