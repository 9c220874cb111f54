"""Applies a chat template with options under which it gives the same text on any day, and with thinking off."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from string import ascii_letters
from typing import Any

from jinja2 import TemplateError

from lab.chats import Chat
from lab.errors import InputError

THINKING_SWITCHES = ("enable_thinking", "thinking")
# Whoever gives one of these has chosen how the model thinks.
_THINKING_OPTIONS = (*THINKING_SWITCHES, "thinking_mode", "reasoning_effort")
PINNED_DATE = "pinned_date"
# Any fixed day serves. It must never change, or stored runs could not be resumed.
_DEFAULT_DATE = "2026-01-01"
# Transformers hands a template nothing but plain data, so the function that reads the clock is replaced by a macro.
_STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in pinned_date_codes.items() %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)


class TemplateRenderer:
    """A tokenizer's chat template, together with its options."""

    def __init__(self, tokenizer: Any, user_options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self.options = dict(user_options)
        """The user's options, with the defaults that this template has a use for. A run records them."""
        self.source = _template_source(tokenizer, user_options)
        self._date_arguments: dict[str, Any] = {}
        if "strftime_now" in self.source:
            date = self.options.setdefault(PINNED_DATE, _DEFAULT_DATE)
            self._date_arguments["chat_template"] = _STRFTIME_MACRO + self.source
            self._date_arguments["pinned_date_codes"] = _date_codes(date)
        self.thinking_switch = next(filter(self._changes_the_prompt, THINKING_SWITCHES), None)
        """The name of the option that turns this template's thinking on and off, if it has one."""
        if self.thinking_switch and not any(name in user_options for name in _THINKING_OPTIONS):
            self.options[self.thinking_switch] = False

    def apply(self, chat: Chat, *, add_generation_prompt: bool, **changes: Any) -> str:
        """Render the chat as text. `changes` override the options for this call."""
        options = {**self.options, **changes, **self._date_arguments}
        for name in THINKING_SWITCHES:
            if options.get(name) is None:  # None leaves the choice to the template.
                options.pop(name, None)
        return self._tokenizer.apply_chat_template(
            list(chat), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    def _changes_the_prompt(self, switch: str) -> bool:
        if switch not in self.source:
            return False
        chat = [{"role": "user", "content": "Hello"}]
        with suppress(TemplateError, TypeError):
            switched_on = self.apply(chat, add_generation_prompt=True, **{switch: True})
            switched_off = self.apply(chat, add_generation_prompt=True, **{switch: False})
            return switched_on != switched_off
        return False


def _template_source(tokenizer: Any, options: Mapping[str, Any]) -> str:
    if not getattr(tokenizer, "chat_template", None):
        return ""
    try:
        return tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    except ValueError:
        names = ", ".join(tokenizer.chat_template)
        raise InputError(f"the model has several chat templates; name one of {names} as chat_template") from None


def _date_codes(text: Any) -> dict[str, str]:
    """Give the value of each strftime code on that date."""
    try:
        date = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise InputError(
            f"the template option {PINNED_DATE} takes a date such as {_DEFAULT_DATE}, not {text!r}"
        ) from None
    codes = [f"%{padding}{letter}" for padding in ("", "-") for letter in ascii_letters]
    return {code: date.strftime(code) for code in codes}
