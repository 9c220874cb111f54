"""Chat messages and tool definitions in the formats of OpenAI, Anthropic and ShareGPT, as chat templates take them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_text, is_blank
from lab.files.fields import Fields
from lab.files.header import fold
from lab.files.nested import decoded

ROLES = ("system", "developer", "user", "assistant", "tool")
_FUNCTION_CALL = "functioncall"  # ShareGPT's speaker of a tool call
_ROLE_OF = (
    {role: role for role in ROLES}
    | dict.fromkeys(("human", "prompter"), "user")
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", _FUNCTION_CALL), "assistant")
    | dict.fromkeys(("observation", "function", "functionresponse", "toolresponse", "ipython"), "tool")
)
_TEXT_PARTS = ("text", "input_text", "output_text")
_STARTS_AS_OBJECTS = re.compile(r"\s*\[\s*\{\s*['\"]")
_SPEAKER_KEY = re.compile(r"""['"](?:role|from)['"]\s*:\s*['"](\w+)['"]""", re.IGNORECASE)
_CONTENT_KEY = re.compile(r"""['"](?:content|value)['"]\s*:""", re.IGNORECASE)
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")

Turn = dict[str, Any]


def is_encoded_chat(text: str) -> bool:
    """Tell whether a cell's text is a list of messages."""
    if not _STARTS_AS_OBJECTS.match(text):
        return False
    speaker = _SPEAKER_KEY.search(text)
    return bool(speaker and fold(speaker[1]) in _ROLE_OF and _CONTENT_KEY.search(text))


def is_message(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    fields = Fields(item)
    if fields.has("role"):
        return fields.has("content") or fields.peek("role") in ROLES
    return fields.has("value") and fold(str(fields.peek("from"))) in _ROLE_OF


def as_messages(items: list[Any]) -> list[Turn]:
    return [turn for number, item in enumerate(items, start=1) for turn in _turns_of(item, f"message {number}")]


def split_transcript(text: str) -> list[Turn]:
    """Split the "Human: ... Assistant: ..." of Anthropic's preference data. Any other text gives no turns."""
    before, *parts = _TRANSCRIPT_TURN.split(text)
    if before:
        return []
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLE_OF[fold(speaker)], "content": content} for speaker, content in pairs]


def as_tools(value: Any, what: str) -> list[dict[str, Any]]:
    """Give tool definitions in OpenAI's form, `{"type": "function", "function": {...}}`."""
    tools = decoded(value, what)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{what} must be a list of tool definitions, not {repr(value)[:40]}")
    return [tool if "function" in tool or "name" not in tool else _wrapped_tool(tool) for tool in tools]


def text_of(content: Any, what: str) -> str:
    """Join a content that may be a list of text parts."""
    if not _is_list_of_parts(content):
        return as_text(content, f"the content of {what}")
    for part in content:
        if part.get("type") not in _TEXT_PARTS:
            raise InputError(f"{what} holds a part of type {repr(part.get('type'))[:40]}, and only text can be read")
    return "\n".join(as_text(part.get("text"), f"a part of {what}") for part in content)


def _turns_of(message: Any, what: str) -> list[Turn]:
    """Convert one message. It may give several turns, because Anthropic puts tool results inside a user's message."""
    fields = Fields(message if isinstance(message, Mapping) else {})
    is_sharegpt = fields.get("role") is None
    speaker = fields.get("from" if is_sharegpt else "role")
    content = fields.get("value" if is_sharegpt else "content")
    calls = _tool_calls(fields, what)
    if speaker is None or (content is None and not calls):
        error = InputError if speaker is None else UnusableRecord
        raise error(f'{what} needs a "role" and a "content", or a "from" and a "value"')
    speaker = as_text(speaker, f"the role of {what}")
    if fold(speaker) not in _ROLE_OF:  # Many chat templates would skip the message without a word.
        raise InputError(f"{what} has the role {speaker[:40]!r}; use one of {', '.join(ROLES)}")

    turn: Turn = {"role": _ROLE_OF[fold(speaker)], "content": ""}
    turn |= {key: value for key, value in fields.unread().items() if value is not None and key != "content"}
    tool_results: list[Turn] = []
    if fold(speaker) == _FUNCTION_CALL:
        written_calls = decoded(content, what)
        if not isinstance(written_calls, list):
            written_calls = [written_calls]
        calls += [_tool_call(call, what) for call in written_calls]
    elif _is_list_of_parts(content):
        tool_results = [_tool_result(part, what) for part in content if part.get("type") == "tool_result"]
        calls += [_tool_call(part, what) for part in content if part.get("type") == "tool_use"]
        thoughts = [part.get("thinking") for part in content if part.get("type") == "thinking"]
        if thoughts:
            turn["reasoning_content"] = "\n".join(as_text(thought, f"a part of {what}") for thought in thoughts)
        others = [part for part in content if part.get("type") not in ("tool_result", "tool_use", "thinking")]
        turn["content"] = text_of(others, what)
    elif content is not None:
        turn["content"] = text_of(content, what)
    if calls:
        turn["tool_calls"] = calls
    if tool_results and not turn["content"]:
        return tool_results
    return [*tool_results, turn]


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) for part in content)


def _tool_calls(fields: Fields, what: str) -> list[dict[str, Any]]:
    calls = decoded(fields.get("tool_calls") or [], f"the tool calls of {what}")
    if not isinstance(calls, list):
        raise InputError(f"the tool calls of {what} must be a list")
    legacy_call = fields.get("function_call")
    if legacy_call:
        calls = [*calls, legacy_call]
    return [_tool_call(call, what) for call in calls]


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or is_blank(function.get("name")):
        raise InputError(f"a tool call of {what} has no name")
    arguments = function.get("arguments", function.get("input", {}))
    # OpenAI writes the arguments as JSON text, which a chat template would encode a second time.
    with suppress(InputError):
        arguments = decoded(arguments, what)
    identifier = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool_result(part: dict[str, Any], what: str) -> Turn:
    content = text_of(part.get("content") or "", what)
    return {"role": "tool", "content": content, "tool_call_id": part.get("tool_use_id")}


def _wrapped_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
