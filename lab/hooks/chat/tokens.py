"""Turns a prompt into token ids, and notes where its system turn, its prompt and its reply end."""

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

# This is the limit of UTF-8. A token holds at least one byte, so no character spans more tokens.
_MAX_BYTES_PER_CHARACTER = 4
# These stand for "other text" before a text. At least one of them does not merge with that text's first token.
_ANCHORS = (".", "1", "\n", "x")
# No think tag or header of a turn takes this many tokens.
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
    """Where the system turn ends, if the chat starts with one."""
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

        Args:
            text: The text to look for. It is an error if it does not occur.

        Returns:
            The index of every token that overlaps an occurrence, in order.

        Example:
            tokens = model.tokenize("When Mary and John met, John waved to")
            second_john = tokens.find("John")[-1]
        """
        pieces = self.pieces
        spans = [match.span() for match in re.finditer(re.escape(text), "".join(pieces))] if text else []
        if not spans:
            raise InputError(f"{text!r} does not occur in the prompt")
        indices = []
        start = 0
        for index, piece in enumerate(pieces):
            # An empty piece is the start of a character that a later token ends.
            end = start + max(len(piece), 1)
            if any(start < span_end and span_start < end for span_start, span_end in spans):
                indices.append(index)
            start += len(piece)
        return indices

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `split`, so that a row that goes to another process does not take the tokenizer along."""
        return vars(self) | {"split": None}

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.ids[: self.prompt_end]

    @property
    def reply(self) -> tuple[int, ...]:
        return self.ids[self.prompt_end : self.reply_end]

    def opened(self) -> "Tokens":
        """Give the same tokens as one prompt to go on from, so that a reply becomes a prefill."""
        return Tokens(self.ids[: self.reply_end], self.reply_end, self.reply_end, self.system_end, split=self.split)

    def answered(self, reply: Sequence[int]) -> "Tokens":
        """Give the same prompt with this reply, and without closing tags."""
        ids = (*self.prompt, *reply)
        return Tokens(ids, self.prompt_end, len(ids), self.system_end, self.lead, self.split)

    def from_answer(self, answer_start: int) -> "Tokens":
        """Count the reasoning at the start of the reply as part of the prompt."""
        return Tokens(self.ids, self.prompt_end + answer_start, self.reply_end, self.system_end, split=self.split)


class ChatEncoder:
    """One model's tokenizer and chat template. It knows how the model is prompted, and how its replies are marked."""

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
        """How this model marks reasoning in its replies."""
        # A fine-tune can teach think tags that the template knows nothing of, so all known ones count.
        tags = self._template.tags
        template_reasoning_tags = [tags.reasoning] if tags.reasoning else []
        return ReplyFormat(self.tokenizer, tags.header, list(dict.fromkeys([*template_reasoning_tags, *KNOWN_TAGS])))

    @cached_property
    def thinking(self) -> Literal["on", "off"] | None:
        """Whether the template has the model think. None if it neither opens a think block nor has a switch."""
        tags = self._template.tags
        switch = self._template.renderer.thinking_switch
        setting = self.template_options.get(switch) if switch else None
        if setting is not None:
            return "on" if setting else "off"
        return "on" if tags.way_to_answer(tags.generation_prompt) else None

    @cached_property
    def closing(self) -> tuple[int, ...]:
        """The tags that the template writes after a reply."""
        return self.encode_text(self._template.tags.closing) if self._template.exists else ()

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first special token after a reply, unless the same token also ends reasoning, as with channels."""
        tags = self._template.tags
        if not self.closing or (tags.reasoning and tags.reasoning.uses_channels):
            return None
        return next((token for token in self.closing if token in tags.added_tokens.values()), None)

    def way_to_answer(self, prompt: Sequence[int]) -> tuple[int, ...]:
        """Return the tokens that skip the reasoning which this prompt leads into. For other prompts there are none."""
        if self.thinking != "on":
            return ()
        tail = self.reply_format.decode(prompt[-_MAX_TAG_TOKENS:], with_tags=True)
        return self.encode_text(self._template.tags.way_to_answer(tail))

    def has_reasoning(self, reply: str) -> bool:
        """Say whether a reply's text holds the end of a think block."""
        return any(tags.end in reply for tags in self.reply_format.tags)

    def parse_reply(self, prompt: Sequence[int], reply: Sequence[int]) -> ReplyParser:
        """Tell the reasoning from the answer in a reply that is already written."""
        no_limits = ReplyLimits(len(reply), len(reply))
        parser = ReplyParser(self.reply_format, self.reply_format.open_tags(prompt), no_limits)
        for token in reply:
            parser.add(token)
        return parser

    def encode(self, prompt: Prompt, reply: str | Sequence[int] | None = None) -> Tokens:
        """Tokenise a string, a chat or a list of ids, with the reply that follows it, if there is one."""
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
        """Give the text of these tokens, without special tokens."""
        return self.reply_format.decode(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Give each token's part of the text. A character that spans tokens goes to the last of them."""
        if self.tokenizer is None:
            return [f"<{token}>" for token in ids]
        pieces = []
        previous_start = 0
        start = 0
        for stop in range(1, len(ids) + 1):
            # A piece is decoded after the piece before it, since some decoders drop a leading space.
            previous_text = self.tokenizer.decode(list(ids[previous_start:start]))
            text = self.tokenizer.decode(list(ids[previous_start:stop]))
            may_continue = stop < len(ids) and stop - start < _MAX_BYTES_PER_CHARACTER
            if text.endswith("\N{REPLACEMENT CHARACTER}") and may_continue:
                pieces.append("")
            else:
                pieces.append(text[len(previous_text) :])
                previous_start = start
                start = stop
        return pieces

    def _render(self, chat: Chat) -> ChatText:
        """Apply the template, and refuse a chat whose tool definitions it would drop."""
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
        ids = self._encode_from_start(text.prompt)
        generation_start = len(ids)
        if text.lead:
            ids, generation_start = self._extend(ids, text.prompt, text.lead)
        prompt_end = len(ids)
        if text.reply:
            ids, prompt_end = self._extend(ids, text.prompt + text.lead, text.reply)
        reply_end = len(ids)
        if text.closing:
            ids += self.encode_text(text.closing)
        system_end = common_length(self._encode_from_start(text.system), ids) if text.system else None
        return Tokens(ids, prompt_end, reply_end, system_end, lead=max(prompt_end - generation_start, 0))

    def _extend(self, prompt_ids: tuple[int, ...], prompt: str, addition: str) -> tuple[tuple[int, ...], int]:
        """Give the ids of `prompt + addition`, and the index at which the addition starts.

        A tokenizer may merge the end of the prompt with the start of the addition. Generation never sees such a token,
        so we keep the prompt's own ids, unless that would change the text.
        """
        together = self._encode_from_start(prompt + addition)
        n_shared = common_length(prompt_ids, together)
        if n_shared == len(prompt_ids):
            return together, n_shared
        apart = prompt_ids + self.encode_text(addition)
        if self.tokenizer.decode(list(apart)) == self.tokenizer.decode(list(together)):
            return apart, len(prompt_ids)
        return together, n_shared

    def _encode_from_start(self, text: str) -> tuple[int, ...]:
        """Tokenise the start of a row. The tokenizer adds its special tokens only if no template or user has."""
        start_token = self.tokenizer.bos_token
        has_start = self._template.exists or bool(start_token and text.startswith(start_token))
        return tuple(self.tokenizer.encode(text, add_special_tokens=not has_start, verbose=False))

    def ends_in_generation_prompt(self, ids: Sequence[int]) -> bool:
        """Say whether these tokens end where the template hands the turn to the assistant."""
        text = self.reply_format.decode(ids, with_tags=True)
        return text.endswith(self._template.tags.generation_prompt)

    def encode_text(self, text: str) -> tuple[int, ...]:
        """Tokenise a text as it is, with no template and no special tokens."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _as_turns(prompt: Any) -> Chat | None:
    """Give a string or a chat as a checked list of messages. Anything else, such as token ids, gives None."""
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
    """Count the tokens with which both sequences start."""
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))
