"""Finds what the agent read and wrote in each model call of an Inspect sample, in the form that chat templates take."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from lab.errors import InputError, UnusableRecord

# A model call inside one of these spans is a grader's or a tool's, even if it goes to the agent's model.
_NON_AGENT_SPANS = ("scorers", "scorer", "tool")


class AgentCall(NamedTuple):
    """One call of the model by the agent."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    reply: str


def agent_calls(sample: Any, model_name: str) -> list[AgentCall]:
    """List the agent's model calls in a sample. The list always has at least one."""
    non_agent_spans = set()
    calls = []
    for event in sample.events:
        if event.event == "span_begin" and (event.type in _NON_AGENT_SPANS or event.parent_id in non_agent_spans):
            non_agent_spans.add(event.id)
        is_agent_call = event.event == "model" and event.model == model_name and event.span_id not in non_agent_spans
        if is_agent_call and _is_action(event):
            tools = [_tool_definition(tool) for tool in event.tools]
            messages = _convert_messages(event.input or _turns_before_reply(event, sample))
            calls.append(AgentCall(messages, tools or None, _reply_text(event.output.message)))
    return calls or _calls_from_transcript(sample)


def _is_action(event: Any) -> bool:
    """Say whether a model call gave a reply, and was not made for a named role or as a utility."""
    return not (event.role or event.utility or event.error) and bool(event.output.choices)


def _turns_before_reply(event: Any, sample: Any) -> list[Any]:
    """Find a call's input in the sample's transcript, for a log that was saved without its events' inputs."""
    reply = event.output.message
    indices = [index for index, turn in enumerate(sample.messages) if reply.id and turn.id == reply.id]
    if not indices:
        indices = [index for index, turn in enumerate(sample.messages) if turn == reply]
    if len(indices) != 1 or indices[0] == 0:
        raise UnusableRecord("a model call has no input, and the transcript does not show it")
    return sample.messages[: indices[0]]


def _calls_from_transcript(sample: Any) -> list[AgentCall]:
    """Rebuild the calls of a sample without events. The transcript has the same turns, but no tool definitions."""
    turns = sample.messages
    if not turns:
        turns = [] if isinstance(sample.input, str) else sample.input
    calls = []
    for index, turn in enumerate(turns):
        if index > 0 and turn.role == "assistant" and turn.source != "input":
            calls.append(AgentCall(_convert_messages(turns[:index]), None, _reply_text(turn)))
    if calls:
        return calls
    # The agent never replied, so only its prompt is known.
    prompt = _convert_messages(turns) or [{"role": "user", "content": sample.input}]
    return [AgentCall(prompt, None, "")]


def _convert_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    return [_convert_message(message) for message in messages]


def _convert_message(message: Any) -> dict[str, Any]:
    parts = [] if isinstance(message.content, str) else message.content
    for part in parts:
        if part.type not in ("text", "reasoning"):
            raise InputError(f"a message holds a part of type {part.type}, and only text can be read")

    turn = {"role": message.role, "content": message.text}
    reasoning = "\n".join(part.reasoning for part in parts if part.type == "reasoning" and not part.redacted)
    if reasoning:
        turn["reasoning_content"] = reasoning
    if message.role == "tool":
        if message.error:
            turn["content"] = f"Error: {message.error.message}"
        turn["name"] = message.function
        turn["tool_call_id"] = message.tool_call_id
    if message.role == "assistant" and message.tool_calls:
        turn["tool_calls"] = [
            {"type": "function", "id": call.id, "function": _function_call(call)} for call in message.tool_calls
        ]
    return turn


def _function_call(tool_call: Any) -> dict[str, Any]:
    return {"name": tool_call.function, "arguments": tool_call.arguments}


def _tool_definition(tool: Any) -> dict[str, Any]:
    parameters = tool.parameters.model_dump(exclude_none=True)
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _reply_text(message: Any) -> str:
    """Give the reply's text, and then each of its tool calls as a line of JSON."""
    lines = [message.text] if message.text else []
    for tool_call in message.tool_calls or ():
        lines.append(json.dumps(_function_call(tool_call), ensure_ascii=False))
    return "\n".join(lines)
