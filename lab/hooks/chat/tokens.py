"""Prompts to token ids with named spans. Each prompt is tokenised once."""

import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from lab.chats import Chat, Prompt, split_tools
from lab.errors import InputError
from lab.hooks.chat.reasoning import KNOWN_TAGS, ReplyFormat, ReplyLimits, ReplyParser
from lab.hooks.chat.templates import ChatTemplate, ChatText

_BYTES_A_CHARACTER = 4
# Texts to put before another. At least one of them does not merge with its start.
_ANCHORS = (".", "1", "\n", "x")
# More than any think tag or header of a turn takes.
_MAX_TAG_TOKENS = 32
# Each chat of a data set may have tools of its own, so only the latest encoders are kept.
_MAX_TOOL_ENCODERS = 64


@dataclass(frozen=True)
class Tokens:
    """Token ids and where their parts end. Whatever follows the reply is the template's closing tags."""

    ids: tuple[int, ...]
    prompt_end: int
    reply_end: int
    system_end: int | None = None
    lead: int = field(default=0, repr=False)
    """How many of the prompt's last tokens the model would generate itself, such as an empty think block."""
    split: Callable[[Sequence[int]], list[str]] | None = field(default=None, repr=False, compare=False)
    """Gives the text of each token."""

    @property
    def pieces(self) -> list[str]:
        """The tokens as strings, which join to the whole text."""
        return self.split(self.ids) if self.split else [f"<{token}>" for token in self.ids]

    def find(self, text: str) -> list[int]:
        """Give the indices of the tokens that hold `text`, wherever it occurs.

        Example:
            tokens = model.tokenize("When Mary and John met, John waved to")
            second_john = tokens.find("John")[-1]
        """
        pieces = self.pieces
        spans = [match.span() for match in re.finditer(re.escape(text), "".join(pieces))] if text else []
        if not spans:
            raise InputError(f"{text!r} does not occur in the prompt")
        found = []
        start = 0
        for index, piece in enumerate(pieces):
            # An empty piece is the start of a character that a later token ends.
            end = start + max(len(piece), 1)
            if any(start < span_end and span_start < end for span_start, span_end in spans):
                found.append(index)
            start += len(piece)
        return found

    def __getstate__(self) -> dict[str, Any]:
        """A row that goes to another process must not take the tokenizer along."""
        return vars(self) | {"split": None}

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.ids[: self.prompt_end]

    @property
    def reply(self) -> tuple[int, ...]:
        return self.ids[self.prompt_end : self.reply_end]

    def opened(self) -> "Tokens":
        """The same tokens as one prompt to go on from: a reply becomes a prefill."""
        return Tokens(self.ids[: self.reply_end], self.reply_end, self.reply_end, self.system_end, split=self.split)

    def answered(self, reply: Sequence[int]) -> "Tokens":
        ids = (*self.prompt, *reply)
        return Tokens(ids, self.prompt_end, len(ids), self.system_end, self.lead, self.split)

    def from_answer(self, answer_start: int) -> "Tokens":
        """Count the reasoning at the start of the reply as part of the prompt."""
        return Tokens(self.ids, self.prompt_end + answer_start, self.reply_end, self.system_end, split=self.split)


class ChatEncoder:
    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, template_options)
        self.template_options = self._template.renderer.options
        """The caller's options, with the defaults that apply to this template."""
        self._by_tools: dict[str, ChatEncoder] = {}

    def with_tools(self, tools: Sequence[Any] | None) -> "ChatEncoder":
        """Return the encoder whose chat template is given these tool definitions."""
        if not tools:
            return self
        key = json.dumps(tools, default=repr)
        if key not in self._by_tools:
            if len(self._by_tools) == _MAX_TOOL_ENCODERS:
                self._by_tools.clear()
            self._by_tools[key] = ChatEncoder(self.tokenizer, {**self.template_options, "tools": list(tools)})
        return self._by_tools[key]

    @cached_property
    def reply_format(self) -> ReplyFormat:
        """A fine-tune can teach think tags that the template knows nothing of, so all known ones count."""
        tags = self._template.tags
        own_tags = [tags.reasoning] if tags.reasoning else []
        return ReplyFormat(self.tokenizer, tags.header, list(dict.fromkeys([*own_tags, *KNOWN_TAGS])))

    @cached_property
    def thinking(self) -> Literal["on", "off"] | None:
        """Whether the template has the model think. None if it neither opens a think block nor has a switch."""
        tags = self._template.tags
        switch = self._template.renderer.thinking_switch
        switched = self.template_options.get(switch) if switch else None
        if switched or (switched is None and tags.way_to_answer(tags.generation_prompt)):
            return "on"
        return None if switched is None else "off"

    @cached_property
    def closing(self) -> tuple[int, ...]:
        """The tags that the template writes after a reply."""
        return self.encode_text(self._template.tags.closing) if self._template.exists else ()

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token after a reply, unless the same token also ends reasoning, as with channels."""
        tags = self._template.tags
        if not self.closing or (tags.reasoning and not tags.reasoning.start):
            return None
        return next((token for token in self.closing if token in tags.added_tokens.values()), None)

    def way_to_answer(self, prompt: Sequence[int]) -> tuple[int, ...]:
        """Return the tokens that skip the reasoning which this prompt leads into. For other prompts there are none."""
        if self.thinking != "on":
            return ()
        tail = self.reply_format.decode(prompt[-_MAX_TAG_TOKENS:], with_tags=True)
        return self.encode_text(self._template.tags.way_to_answer(tail))

    def has_reasoning(self, reply: str) -> bool:
        return any(tags.end in reply for tags in self.reply_format.tags)

    def parse_reply(self, prompt: Sequence[int], reply: Sequence[int]) -> ReplyParser:
        """Tell the reasoning from the answer in a reply that is already written."""
        no_limits = ReplyLimits(len(reply), len(reply))
        parser = ReplyParser(self.reply_format, self.reply_format.open_tags(prompt), no_limits)
        for token in reply:
            parser.add(token)
        return parser

    def encode(self, prompt: Prompt, reply: str | Sequence[int] | None = None) -> Tokens:
        turns = _as_turns(prompt)
        if self.tokenizer is None and (turns is not None or isinstance(reply, str)):
            raise InputError("this model has no tokenizer, so it takes token ids only")
        if turns is None:
            ids = _as_ids(prompt)
            tokens = Tokens(ids, len(ids), len(ids))
        elif reply is not None and turns[-1]["role"] == "assistant":
            raise InputError("the chat already ends in a reply, and another was given")
        elif isinstance(reply, str):
            return self._encode_chat([*turns, {"role": "assistant", "content": reply}])
        else:
            tokens = self._encode_chat(turns)
        if reply is None:
            return tokens
        return tokens.answered(self.encode_text(reply) if isinstance(reply, str) else _as_ids(reply))

    def encode_within_text(self, text: str) -> tuple[int, ...]:
        """Tokenise a text as it would be after other text. SentencePiece adds a space to one that stands alone."""
        if self.tokenizer is None:
            raise InputError("this model has no tokenizer, so it takes token ids only")
        for anchor in _ANCHORS:
            anchor_ids = self.encode_text(anchor)
            ids = self.encode_text(anchor + text)
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self.encode_text(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.reply_format.decode(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's part of the text. A character that spans tokens goes to the last of them."""
        if self.tokenizer is None:
            return [f"<{token}>" for token in ids]
        pieces, context, start = [], 0, 0
        for stop in range(1, len(ids) + 1):
            # After the piece before it, since some decoders drop a leading space.
            before, after = (self.tokenizer.decode(list(ids[context:end])) for end in (start, stop))
            unfinished = after.endswith("\ufffd") and stop < len(ids) and stop - start < _BYTES_A_CHARACTER
            pieces.append("" if unfinished else after[len(before) :])
            context, start = (context, start) if unfinished else (start, stop)
        return pieces

    def _render(self, chat: Chat) -> ChatText:
        chat, tools = split_tools(chat)
        text = self.with_tools(tools)._template.render(chat)
        if not tools or "tools" in self.template_options:
            return text
        try:
            without_tools = self._template.render(chat)
        except InputError:  # Only the model's template for tools takes this chat.
            return text
        if text == without_tools:
            raise InputError(
                "the model's chat template drops the chat's tool definitions, so the model would never read them. "
                "To go on without them, give --column ignore=tools"
            )
        return text

    def _encode_chat(self, chat: Chat) -> Tokens:
        text = self._render(chat)
        ids = self._opening(text.prompt)
        generation_start = len(ids)
        if text.lead:
            ids, generation_start = self._join(ids, text.prompt, text.lead)
        prompt_end = len(ids)
        if text.reply:
            ids, prompt_end = self._join(ids, text.prompt + text.lead, text.reply)
        reply_end = len(ids)
        if text.closing:
            ids += self.encode_text(text.closing)
        system_end = common_length(self._opening(text.system), ids) if text.system else None
        return Tokens(ids, prompt_end, reply_end, system_end, lead=max(prompt_end - generation_start, 0))

    def _join(self, prompt_ids: tuple[int, ...], prompt: str, reply: str) -> tuple[tuple[int, ...], int]:
        """Keep the prompt's ids as generation sees them, unless that would change the text."""
        whole = self._opening(prompt + reply)
        shared = common_length(prompt_ids, whole)
        if shared == len(prompt_ids):
            return whole, shared
        apart = prompt_ids + self.encode_text(reply)
        if self.tokenizer.decode(list(apart)) == self.tokenizer.decode(list(whole)):
            return apart, len(prompt_ids)
        return whole, shared

    def _opening(self, text: str) -> tuple[int, ...]:
        start = self.tokenizer.bos_token
        has_start = self._template.exists or bool(start and text.startswith(start))
        return tuple(self.tokenizer.encode(text, add_special_tokens=not has_start, verbose=False))

    def ends_in_generation_prompt(self, ids: Sequence[int]) -> bool:
        """Say whether these tokens end where the template hands the turn to the assistant."""
        text = self.reply_format.decode(ids, with_tags=True)
        return text.endswith(self._template.tags.generation_prompt)

    def encode_text(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _as_turns(prompt: Any) -> Chat | None:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt or not isinstance(prompt[0], Mapping):
        return None
    for turn in prompt:
        if not isinstance(turn, Mapping) or "role" not in turn or not isinstance(turn.get("content", ""), str | None):
            raise InputError("every chat message needs a role, and its content must be text")
        if "content" not in turn and "tool_calls" not in turn:
            raise InputError(f"a chat message has no content, only the keys {list(turn)}")
    return prompt


def _as_ids(values: Any) -> tuple[int, ...]:
    with suppress(TypeError):
        if not isinstance(values, bytes):
            return tuple(map(operator.index, values))
    raise InputError("expected a string, a list of chat messages or a list of token ids")


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
