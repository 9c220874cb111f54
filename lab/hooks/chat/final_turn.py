"""A chat's final reply as the text that the model would generate for it.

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
    prompt: str
    """The text that generation starts from."""
    lead: str
    """The tags between that and the reply, such as an empty think block."""
    reply: str
    closing: str


class FinalTurn:
    """Renders the replies to one question."""

    def __init__(self, renderer: TemplateRenderer, tags: TemplateTags, question: Chat) -> None:
        self._renderer = renderer
        self._tags = tags
        self._question = question

    def render(self, turn: Message) -> AnsweredText:
        reasoning, answer = self._split(turn)
        answer_turn = {key: value for key, value in turn.items() if key not in REASONING_FIELDS}
        if answer is not None:
            answer_turn["content"] = answer
        if not reasoning.strip():
            return self._without_reasoning(answer_turn, {})
        # A reply that reasons was written with thinking on.
        switch = self._renderer.thinking_switch
        options = {switch: True} if switch else {}
        if answer is None:
            return self._attached(self._renderer.apply(self._question, ask=True, **options), turn["content"], "")
        return self._with_reasoning(turn, reasoning, answer_turn, options)

    def _split(self, turn: Message) -> tuple[str, str | None]:
        """Return the reasoning and the answer. The answer is None where the turn breaks off in its reasoning."""
        content = turn.get("content") or ""
        for field in REASONING_FIELDS:
            if isinstance(turn.get(field), str) and turn[field].strip():
                return turn[field], content
        tags = self._tags.reasoning
        if tags is None or not tags.start:
            return "", content
        reasoning, found, answer = content.partition(tags.end)
        if found:
            return reasoning.strip().removeprefix(tags.start), answer.lstrip()
        return (content, None) if content.lstrip().startswith(tags.start) else ("", content)

    def _without_reasoning(self, turn: Message, options: dict[str, Any]) -> AnsweredText:
        prompt = self._renderer.apply(self._question, ask=True, **options)
        as_history = partial(self._as_history, prompt, options)
        opening, found, closing = as_history({"role": "assistant", "content": ANSWER_MARK}).partition(ANSWER_MARK)
        if not found:
            return AnsweredText(prompt, "", turn["content"], "")
        whole = as_history(turn)
        if turn.get("tool_calls") and whole == as_history({"role": "assistant", "content": turn["content"]}):
            raise InputError("the model's chat template does not write the reply's tool calls")
        whole, closing = self._cut_closing(whole, closing)
        if opening.startswith(prompt) and not whole.startswith(opening) and whole.startswith(prompt):
            opening = prompt  # A tool call can have a header of its own.
        reply = whole[len(opening) :] if whole.startswith(opening) else turn["content"]
        lead = opening[len(prompt) :] if opening.startswith(prompt) else ""
        lead += self._tags.end_of_open_block(prompt + lead)
        if lead.isspace():
            # The model writes such a space as part of the reply's first token.
            return AnsweredText(prompt, "", lead + reply if reply else "", closing)
        return AnsweredText(prompt, lead, reply, closing)

    def _with_reasoning(
        self, turn: Message, reasoning: str, answer_turn: Message, options: dict[str, Any]
    ) -> AnsweredText:
        plain = self._without_reasoning(answer_turn, options)
        fields = dict.fromkeys(REASONING_FIELDS, reasoning.strip())
        tags = self._tags.reasoning
        for candidate in (turn, {**answer_turn, **fields}):
            whole, closing = self._cut_closing(self._as_history(plain.prompt, options, candidate), plain.closing)
            reply = whole[len(plain.prompt) :]
            before_answer = reply.removesuffix(plain.reply)
            has_tags_twice = tags is not None and before_answer.count(tags.end) > 1
            if whole.startswith(plain.prompt) and reasoning.strip() in before_answer and not has_tags_twice:
                return AnsweredText(plain.prompt, "", reply, closing)
        if tags is None or not tags.start:
            return plain  # The template has no place for reasoning.
        # The template leaves reasoning out of a chat's history, but generation would have written it.
        head = self._head(plain.prompt)
        if self._tags.end_of_open_block(plain.prompt):
            block = plain.prompt[len(head) :] + reasoning.strip() + self._tags.end_of_open_block(plain.prompt)
        else:
            gap = "\n" if tags.start[-1].isalnum() else ""  # A tag that ends in a word must not run into the text.
            block = tags.start + gap + reasoning.strip() + gap + tags.end
        return self._attached(plain.prompt, block + plain.reply, plain.closing)

    def _attached(self, prompt: str, turn_text: str, closing: str) -> AnsweredText:
        """Attach a turn that brings its own think tags, of which the generation prompt may hold the first."""
        head = self._head(prompt)
        text = head + turn_text
        if not text.startswith(prompt):
            prompt = head
        return AnsweredText(prompt, "", text[len(prompt) :], closing)

    def _head(self, prompt: str) -> str:
        """Cut the generation prompt before its think tags."""
        tags = self._tags.reasoning
        if tags is None or not self._tags.header:
            return prompt
        before, header, after = prompt.rpartition(self._tags.header)
        if not header:
            return prompt
        return before + header + after.partition(tags.start)[0].partition(tags.end)[0]

    def _as_history(self, prompt: str, options: dict[str, Any], turn: Message) -> str:
        """Render the chat with this final turn, and keep the generation prompt's text for all that comes before it."""
        whole = self._renderer.apply([*self._question, turn], ask=False, **options)
        header = self._tags.header
        if whole.startswith(prompt) or not header or header not in prompt:
            return whole
        headers_in_prompt = prompt.count(header)
        parts = whole.split(header, headers_in_prompt)
        if len(parts) <= headers_in_prompt:
            return whole
        return prompt.rpartition(header)[0] + header + parts[-1]

    def _cut_closing(self, whole: str, usual_closing: str) -> tuple[str, str]:
        """A turn with a tool call can end in another tag than the usual one."""
        if whole.endswith(usual_closing):
            return whole.removesuffix(usual_closing), usual_closing
        text = whole.rstrip()
        last_tag = max((token for token in self._tags.added_tokens if text.endswith(token)), key=len, default="")
        cut = len(text) - len(last_tag)
        return whole[:cut], whole[cut:]
