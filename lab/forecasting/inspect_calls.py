"""What the agent read and wrote in each model call of an Inspect sample, in the form that chat templates take."""

import json
from typing import Any, NamedTuple

from lab.errors import InputError, UnusableRecord


class Call(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    reply: str


def calls_of(sample: Any, model: str) -> list[Call]:
    """One at least. The calls of graders and of tools are left out, even where they are to the same model."""
    aside, calls = set(), []
    for event in sample.events:
        if event.event == "span_begin" and (event.type in ("scorers", "scorer", "tool") or event.parent_id in aside):
            aside.add(event.id)
        if event.event == "model" and event.model == model and event.span_id not in aside and _is_an_action(event):
            tools = [_tool(tool) for tool in event.tools] or None
            calls.append(
                Call(
                    list(map(_message, event.input or _turns_before(event, sample))),
                    tools,
                    _reply(event.output.message),
                )
            )
    return calls or _without_events(sample)


def _is_an_action(event: Any) -> bool:
    return not (event.role or event.utility or event.error) and bool(event.output.choices)


def _turns_before(event: Any, sample: Any) -> list[Any]:
    """A log may be saved without its events' inputs. The transcript then shows what came before the reply."""
    reply = event.output.message
    places = [place for place, turn in enumerate(sample.messages) if reply.id and turn.id == reply.id]
    places = places or [place for place, turn in enumerate(sample.messages) if turn == reply]
    if len(places) != 1 or places[0] == 0:
        raise UnusableRecord("a model call has no input, and the transcript does not show it")
    return sample.messages[: places[0]]


def _without_events(sample: Any) -> list[Call]:
    """The transcript has the same turns, but not the tools' definitions."""
    turns = sample.messages or ([] if isinstance(sample.input, str) else sample.input)
    calls = [
        Call(list(map(_message, turns[:place])), None, _reply(turn))
        for place, turn in enumerate(turns)
        if place and turn.role == "assistant" and turn.source != "input"
    ]
    return calls or [Call(list(map(_message, turns)) or [{"role": "user", "content": sample.input}], None, "")]


def _message(message: Any) -> dict[str, Any]:
    parts = [] if isinstance(message.content, str) else message.content
    if others := [part.type for part in parts if part.type not in ("text", "reasoning")]:
        raise InputError(f"a message holds a part of type {others[0]}, and only text can be read")
    plain = {"role": message.role, "content": message.text}
    if reasoning := "\n".join(part.reasoning for part in parts if part.type == "reasoning" and not part.redacted):
        plain["reasoning_content"] = reasoning
    if message.role == "tool":
        content = f"Error: {message.error.message}" if message.error else message.text
        plain |= {"content": content, "name": message.function, "tool_call_id": message.tool_call_id}
    if message.role == "assistant" and message.tool_calls:
        plain["tool_calls"] = [{"type": "function", "id": c.id, "function": _function(c)} for c in message.tool_calls]
    return plain


def _function(call: Any) -> dict[str, Any]:
    return {"name": call.function, "arguments": call.arguments}


def _tool(tool: Any) -> dict[str, Any]:
    parameters = tool.parameters.model_dump(exclude_none=True)
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _reply(message: Any) -> str:
    calls = (json.dumps(_function(call), ensure_ascii=False) for call in message.tool_calls or ())
    return "\n".join(filter(None, [message.text, *calls]))
