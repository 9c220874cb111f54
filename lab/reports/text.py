"""Users' and models' text, made safe to show."""

import re
from collections.abc import Sequence
from typing import Any

# Control characters can drive a terminal, and direction overrides can reorder what a reader sees.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_PROMPT_LENGTH = 200


def visible(text: str) -> str:
    """Write each control character as its escape sequence."""
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def last_turn(prompt: str | Sequence[Any]) -> str:
    """Give the start of a chat's last turn. A string or a list of token ids is its own last turn."""
    last = prompt[-1] if prompt else ""
    text = str(last.get("content")) if isinstance(last, dict) else str(prompt)
    if len(text) > _MAX_PROMPT_LENGTH:
        return text[:_MAX_PROMPT_LENGTH] + "…"
    return text
