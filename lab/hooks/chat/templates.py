"""Renders a chat as the text that the model reads, and refuses a chat of which the template would lose a part."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import TemplateError

from lab.chats import Chat, ends_in_reply
from lab.errors import InputError, first_line
from lab.hooks.chat.final_turn import AnsweredText, FinalTurn
from lab.hooks.chat.template_options import TemplateRenderer
from lab.hooks.chat.template_tags import TemplateTags
from lab.hooks.chat.templated_text import is_templated, read_templated

# This joins turns where a model has no template, and a system text to the user turn that carries it.
_GAP = "\n\n"
_INSTRUCTION_ROLES = ("system", "developer")


class ChatText(NamedTuple):
    """The four parts of an `AnsweredText`, and the system turn."""

    prompt: str
    lead: str
    reply: str
    closing: str
    system: str
    """The start of `prompt`, up to the end of the system turn. Empty without one."""


class ChatTemplate:
    """A model's chat template. Without one, the turns are joined by blank lines."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.renderer = TemplateRenderer(tokenizer, options)
        self.tags = TemplateTags(tokenizer, self.renderer)
        self.exists = bool(self.renderer.source)
        self._writes_tool_calls = False
        self._dropped_by_shape: dict[tuple[Any, ...], list[int]] = {}

    def render(self, chat: Chat) -> ChatText:
        """Give the chat's text, cut where its parts end."""
        answered = ends_in_reply(chat)
        question = chat[:-1] if answered else chat
        reply = _content(chat[-1]) if answered else ""
        if not question:
            raise InputError("the chat holds a reply and nothing before it")
        system = _content(chat[0]).strip() if chat[0]["role"] in _INSTRUCTION_ROLES else ""
        if not self.exists:
            prompt = _GAP.join(_content(turn) for turn in question)
            return ChatText(prompt, lead="", reply=reply, closing="", system=_up_to(prompt, system))
        if any(turn["role"] == "user" and is_templated(_content(turn), self.tags) for turn in question):
            return ChatText(*read_templated(question, reply if answered else None, self.tags), system="")
        try:
            question = self._with_every_turn_shown(question)
            if answered:
                text = FinalTurn(self.renderer, self.tags, question).render(chat[-1])
            else:
                text = AnsweredText(self.renderer.apply(question, add_generation_prompt=True))
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses this chat: {first_line(error)}") from None
        return ChatText(*text, system=self._system_part(question, text.prompt, system))

    def _with_every_turn_shown(self, chat: Chat) -> Chat:
        """Give opening instructions a role that the template knows, and refuse a chat that would lose a turn."""
        if chat[0]["role"] == "developer" and self._loses_first_turn(chat):
            chat = [{**chat[0], "role": "system"}, *chat[1:]]
        if chat[0]["role"] == "system" and _has_text(chat[0]) and self._loses_first_turn(chat):
            chat = _system_as_user_text(chat)
        dropped = self._dropped_turns(chat)
        if dropped:
            role = chat[dropped[0]]["role"]
            raise InputError(f"the model's chat template drops a {role} message, so the model would never read it")
        if any(turn.get("tool_calls") for turn in chat) and not self._writes_tool_calls:
            self._check_tool_calls_are_written(chat)
        return chat

    def _check_tool_calls_are_written(self, chat: Chat) -> None:
        without_calls = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in chat]
        with_calls = self.renderer.apply(chat, add_generation_prompt=True)
        with suppress(TemplateError, TypeError):  # A template that insists on the calls does write them.
            if with_calls == self.renderer.apply(without_calls, add_generation_prompt=True):
                raise InputError("the model's chat template drops tool calls, so the model would never read them")
        self._writes_tool_calls = True

    def _loses_first_turn(self, chat: Chat) -> bool:
        try:
            return 0 in self._dropped_turns(chat)
        except TemplateError:
            return True

    def _dropped_turns(self, chat: Chat) -> list[int]:
        """List the turns that the template leaves out. Markers replace their text, which might also occur elsewhere."""
        shape = tuple((str(turn["role"]), _has_text(turn)) for turn in chat)
        if shape not in self._dropped_by_shape:
            markers = {index: f"LABTURN{index}MARK" for index, turn in enumerate(chat) if _has_text(turn)}
            marked = list(chat)
            for index, marker in markers.items():
                marked[index] = {**chat[index], "content": marker}
            text = self.renderer.apply(marked, add_generation_prompt=True)
            self._dropped_by_shape[shape] = [index for index, marker in markers.items() if marker not in text]
        return self._dropped_by_shape[shape]

    def _system_part(self, chat: Chat, prompt: str, system: str) -> str:
        """Give the start of `prompt` up to the end of the system turn, with its closing tag if it has one."""
        if system and chat[0]["role"] in _INSTRUCTION_ROLES:
            try:
                alone = self.renderer.apply(chat[:1], add_generation_prompt=False)
            except (TemplateError, TypeError):  # Some templates insist on a user turn.
                alone = ""
            if system in alone and prompt.startswith(alone):
                return alone
        return _up_to(prompt, system)


def _content(turn: Mapping[str, Any]) -> str:
    return turn.get("content") or ""


def _has_text(turn: Mapping[str, Any]) -> bool:
    # Some templates write a tool call in place of its turn's text, as the model was trained. That is no loss.
    return bool(_content(turn).strip()) and not turn.get("tool_calls")


def _up_to(text: str, part: str) -> str:
    """Give the text up to the end of `part`, or nothing if it does not hold `part`."""
    start = text.find(part) if part else -1
    return "" if start < 0 else text[: start + len(part)]


def _system_as_user_text(chat: Chat) -> Chat:
    """Move the system text to the start of the first user turn, for a template that has no system role."""
    if len(chat) < 2 or chat[1]["role"] != "user":
        raise InputError("the model's chat template has no system role, and the chat has no user turn to carry it")
    return [{**chat[1], "content": chat[0]["content"] + _GAP + chat[1]["content"]}, *chat[2:]]
