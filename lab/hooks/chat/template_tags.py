"""Finds what a chat template writes around turns and reasoning, by rendering a few short chats with it."""

from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from lab.chats import Chat
from lab.hooks.chat.reasoning import KNOWN_TAGS, ReasoningTags, channel_tags
from lab.hooks.chat.template_options import TemplateRenderer

# These markers stand for a turn's text. They are plain capitals, which no filter in a template escapes or trims.
_QUESTION = "LABQUESTIONMARK"
_REASONING = "LABREASONINGMARK"
ANSWER_MARK = "LABANSWERMARK"
_USER_TURN = {"role": "user", "content": _QUESTION}
_ASSISTANT_TURN = {"role": "assistant", "content": ANSWER_MARK}
# Templates look for a turn's reasoning under one of these keys.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class TemplateTags:
    """The tags of one template. Each is empty where the template writes none, or where there is no template."""

    def __init__(self, tokenizer: Any, renderer: TemplateRenderer) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer

    @cached_property
    def user_closing(self) -> str:
        """What ends a user's turn, where the template writes it apart from the generation prompt."""
        closing = self._after_question([_USER_TURN], add_generation_prompt=False)
        with_prompt = self._after_question([_USER_TURN], add_generation_prompt=True)
        is_apart = with_prompt.startswith(closing) and with_prompt.removeprefix(closing).strip()
        return closing if is_apart else ""

    @cached_property
    def generation_prompt(self) -> str:
        """What the template writes after the user's turn to make the model reply."""
        return self._after_question([_USER_TURN], add_generation_prompt=True).removeprefix(self.user_closing)

    @cached_property
    def header(self) -> str:
        """What opens the assistant's turn: the generation prompt, up to any tag of reasoning."""
        header = self.generation_prompt
        for tags in KNOWN_TAGS:
            header = tags.text_before(header)
        return header.strip()

    @cached_property
    def closing(self) -> str:
        """What follows the assistant's reply."""
        return self._render([_USER_TURN, _ASSISTANT_TURN], add_generation_prompt=False).partition(ANSWER_MARK)[2]

    @cached_property
    def reasoning(self) -> ReasoningTags | None:
        """The tags that this template puts around reasoning."""
        for tags in KNOWN_TAGS:
            if tags.end in self._renderer.source or tags.start in self.generation_prompt:
                return tags
        with_prompt = self._render([_USER_TURN], add_generation_prompt=True)
        without_prompt = self._render([_USER_TURN], add_generation_prompt=False)
        if with_prompt == without_prompt or not self.header:
            return None
        before_answer = self._before_answer(_ASSISTANT_TURN)
        if before_answer.strip():
            return channel_tags(before_answer)
        # The tags are none that we know, so we see what the template puts around a turn's reasoning.
        reasoning_turn = _ASSISTANT_TURN | dict.fromkeys(REASONING_FIELDS, _REASONING)
        start, _, end = self._before_answer(reasoning_turn).partition(_REASONING)
        if start.strip() and end.strip():
            return ReasoningTags(start.strip(), end.strip())
        return None

    @cached_property
    def start_token(self) -> str:
        """The tokenizer's start token, if the template writes it."""
        token = self._tokenizer.bos_token or ""
        return token if self._render([_USER_TURN], add_generation_prompt=True).startswith(token) else ""

    @cached_property
    def openings(self) -> tuple[str, ...]:
        """The tags with which a rendered chat can begin, with or without its start token."""
        openings = [self.start_token] if self.start_token else []
        for chat in ([_USER_TURN], [{"role": "system", "content": _QUESTION}, _USER_TURN]):
            text = self._render(chat, add_generation_prompt=True).partition(_QUESTION)[0]
            text = text.removeprefix(self.start_token).strip()
            added_tokens = [token for token in self.added_tokens if text.startswith(token)]
            openings += added_tokens or text.split()[:1]
        return tuple(openings)

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokenizer's special and added tokens, less those that are only whitespace."""
        return {token: number for token, number in self._tokenizer.get_added_vocab().items() if token.strip()}

    def end_of_open_block(self, prompt: str) -> str:
        """Return the text that closes the think block which the prompt ends by opening, or else nothing."""
        tags = self.reasoning
        if tags is None or tags.uses_channels or not prompt.rstrip().endswith(tags.start):
            return ""
        # Templates that break the line after the start tag also do so around the end tag.
        return f"\n{tags.end}\n\n" if prompt.endswith("\n") else tags.end

    def way_to_answer(self, prompt: str) -> str:
        """Return the text that takes the model from the end of this prompt straight to its answer."""
        if self.reasoning and self.reasoning.uses_channels and prompt.rstrip().endswith(self.header):
            return self._before_answer(_ASSISTANT_TURN)
        switch = self._renderer.thinking_switch
        if switch and self.generation_prompt and prompt.endswith(self.generation_prompt):
            # With thinking off, such a template adds an empty think block to the same generation prompt.
            switched_off = self._renderer.apply([_USER_TURN], add_generation_prompt=True, **{switch: False})
            ending = switched_off.partition(_QUESTION)[2].removeprefix(self.user_closing)
            if ending.startswith(self.generation_prompt) and not self.end_of_open_block(prompt):
                return ending.removeprefix(self.generation_prompt)
        return self.end_of_open_block(prompt)

    def _before_answer(self, turn: dict[str, str]) -> str:
        """Give what the template writes between the header of this assistant turn and its answer."""
        after_header = self._after_question([_USER_TURN, turn], add_generation_prompt=False).partition(self.header)[2]
        return after_header.partition(ANSWER_MARK)[0]

    def _after_question(self, chat: Chat, *, add_generation_prompt: bool) -> str:
        return self._render(chat, add_generation_prompt=add_generation_prompt).partition(_QUESTION)[2]

    def _render(self, chat: Chat, *, add_generation_prompt: bool) -> str:
        if not self._renderer.source:
            return ""
        try:
            return self._renderer.apply(chat, add_generation_prompt=add_generation_prompt)
        except (TemplateError, TypeError):  # The user's own chat will be refused with the template's reason.
            return ""
