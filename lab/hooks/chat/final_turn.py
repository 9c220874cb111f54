"""Renders a chat's final reply as the text that the model would generate for it.

A template writes a finished turn as history, which can differ from what generation sees: the system text may move, or
the think block may be left out. So the reply is always attached to the generation prompt.
"""

from functools import partial
from typing import Any, NamedTuple

from lab.chats import Chat, Message
from lab.errors import InputError
from lab.hooks.chat.template_options import TemplateRenderer
from lab.hooks.chat.template_tags import ANSWER_MARK, REASONING_FIELDS, TemplateTags


class AnsweredText(NamedTuple):
    """A rendered chat in four parts, which join to the whole text."""

    prompt: str
    """The text that generation starts from."""
    lead: str = ""
    """The tags between that and the reply, such as an empty think block."""
    reply: str = ""
    closing: str = ""
    """The tags that end the assistant's turn."""


class FinalTurn:
    """Renders the assistant's turn that follows `question`, which is the rest of the chat."""

    def __init__(self, renderer: TemplateRenderer, tags: TemplateTags, question: Chat) -> None:
        self._renderer = renderer
        self._tags = tags
        self._question = question

    def render(self, turn: Message) -> AnsweredText:
        """Give the text of the question with this turn as its reply."""
        reasoning, answer = self._split(turn)
        answer_turn = {key: value for key, value in turn.items() if key not in REASONING_FIELDS}
        if answer is not None:
            answer_turn["content"] = answer
        if not reasoning.strip():
            return self._without_reasoning(answer_turn, options={})

        # A reply that reasons was written with thinking on.
        switch = self._renderer.thinking_switch
        options = {switch: True} if switch else {}
        if answer is None:
            prompt = self._renderer.apply(self._question, add_generation_prompt=True, **options)
            return self._attach(prompt, turn["content"], closing="")
        return self._with_reasoning(turn, reasoning.strip(), answer_turn, options)

    def _split(self, turn: Message) -> tuple[str, str | None]:
        """Return the reasoning and the answer. The answer is None where the turn breaks off in its reasoning."""
        content = turn.get("content") or ""
        for field in REASONING_FIELDS:
            if isinstance(turn.get(field), str) and turn[field].strip():
                return turn[field], content
        tags = self._tags.reasoning
        if tags is None or tags.uses_channels:
            return "", content
        reasoning, end_tag, answer = content.partition(tags.end)
        if end_tag:
            return reasoning.strip().removeprefix(tags.start), answer.lstrip()
        if content.lstrip().startswith(tags.start):
            return content, None
        return "", content

    def _without_reasoning(self, turn: Message, options: dict[str, Any]) -> AnsweredText:
        """Render a marker as the reply, to learn what the template puts around one. Then cut the real reply alike."""
        prompt = self._renderer.apply(self._question, add_generation_prompt=True, **options)
        as_history = partial(self._as_history, prompt, options)
        marked_text = as_history({"role": "assistant", "content": ANSWER_MARK})
        before_reply, marker, usual_closing = marked_text.partition(ANSWER_MARK)
        if not marker:
            return AnsweredText(prompt, reply=turn["content"])

        whole = as_history(turn)
        if turn.get("tool_calls") and whole == as_history({"role": "assistant", "content": turn["content"]}):
            raise InputError("the model's chat template does not write the reply's tool calls")
        whole, closing = self._cut_closing(whole, usual_closing)
        if before_reply.startswith(prompt) and whole.startswith(prompt) and not whole.startswith(before_reply):
            before_reply = prompt  # A tool call can have a header of its own.
        reply = whole.removeprefix(before_reply) if whole.startswith(before_reply) else turn["content"]

        lead = before_reply.removeprefix(prompt) if before_reply.startswith(prompt) else ""
        lead += self._tags.end_of_open_block(prompt + lead)
        if lead.isspace():
            # The model writes such a space as part of the reply's first token.
            return AnsweredText(prompt, reply=lead + reply if reply else "", closing=closing)
        return AnsweredText(prompt, lead, reply, closing)

    def _with_reasoning(
        self, turn: Message, reasoning: str, answer_turn: Message, options: dict[str, Any]
    ) -> AnsweredText:
        """Have the template write the reasoning. If it leaves reasoning out of a history, write the block ourselves."""
        answer_only = self._without_reasoning(answer_turn, options)
        prompt = answer_only.prompt
        tags = self._tags.reasoning
        # Some templates look for the reasoning in the content, and others in a field of its own.
        turn_with_fields = {**answer_turn, **dict.fromkeys(REASONING_FIELDS, reasoning)}
        for candidate in (turn, turn_with_fields):
            whole, closing = self._cut_closing(self._as_history(prompt, options, candidate), answer_only.closing)
            reply = whole[len(prompt) :]
            before_answer = reply.removesuffix(answer_only.reply)
            has_tags_twice = tags is not None and before_answer.count(tags.end) > 1
            if whole.startswith(prompt) and reasoning in before_answer and not has_tags_twice:
                return AnsweredText(prompt, reply=reply, closing=closing)
        if tags is None or tags.uses_channels:
            return answer_only  # The template has no place for reasoning.

        block_end = self._tags.end_of_open_block(prompt)
        if block_end:
            block_start = prompt.removeprefix(self._before_think_tags(prompt))
            block = block_start + reasoning + block_end
        else:
            gap = "\n" if tags.start[-1].isalnum() else ""  # A tag that ends in a word must not run into the text.
            block = tags.start + gap + reasoning + gap + tags.end
        return self._attach(prompt, block + answer_only.reply, answer_only.closing)

    def _attach(self, prompt: str, turn_text: str, closing: str) -> AnsweredText:
        """Attach a turn that brings its own think tags, of which the generation prompt may hold the first."""
        bare_prompt = self._before_think_tags(prompt)
        text = bare_prompt + turn_text
        if not text.startswith(prompt):
            prompt = bare_prompt
        return AnsweredText(prompt, reply=text.removeprefix(prompt), closing=closing)

    def _before_think_tags(self, prompt: str) -> str:
        """Cut off any think tags that follow the prompt's last header."""
        tags = self._tags.reasoning
        if tags is None or not self._tags.header:
            return prompt
        before, header, after = prompt.rpartition(self._tags.header)
        if not header:
            return prompt
        return before + header + tags.text_before(after)

    def _as_history(self, prompt: str, options: dict[str, Any], turn: Message) -> str:
        """Render the chat with this final turn, and keep the generation prompt's text for all that comes before it."""
        whole = self._renderer.apply([*self._question, turn], add_generation_prompt=False, **options)
        header = self._tags.header
        if whole.startswith(prompt) or not header or header not in prompt:
            return whole
        # The final turn follows the header that has the same number as the prompt's last one.
        n_headers = prompt.count(header)
        parts = whole.split(header, n_headers)
        if len(parts) <= n_headers:
            return whole
        return prompt.rpartition(header)[0] + header + parts[-1]

    def _cut_closing(self, whole: str, usual_closing: str) -> tuple[str, str]:
        """Split off the tags that end the turn. A turn with a tool call can end in another tag than the usual one."""
        if whole.endswith(usual_closing):
            return whole.removesuffix(usual_closing), usual_closing
        text = whole.rstrip()
        last_tag = max((token for token in self._tags.added_tokens if text.endswith(token)), key=len, default="")
        cut = len(text) - len(last_tag)
        return whole[:cut], whole[cut:]
