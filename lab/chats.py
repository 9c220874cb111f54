"""What a prompt is before it is tokenised."""

from collections.abc import Mapping, Sequence
from typing import Any

from lab.errors import InputError

Message = Mapping[str, Any]
Chat = Sequence[Message]
Prompt = str | Chat | Sequence[int]


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """Put a system message before the prompt. A prompt that has its own is refused rather than overwritten."""
    if system is None:
        return prompt
    turns: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not all(isinstance(turn, Mapping) for turn in turns):
        raise InputError("a system prompt cannot be added to token ids")
    if any(turn.get("role") == "system" for turn in turns):
        raise InputError("a system prompt was given, but a chat already has its own; drop one of the two")
    return [{"role": "system", "content": system}, *turns]


def with_reply(prompt: Prompt, reply: str) -> Chat:
    """Append the assistant's reply to the prompt, as a judge reads it. A prompt of token ids has no text to keep."""
    return [*as_turns(prompt), {"role": "assistant", "content": reply}]


def with_tools(chat: Chat, tools: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Attach tool definitions to a chat's first user message, so that they stay with it when it is cut or stored."""
    turns = [dict(turn) for turn in chat]
    carrier = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    carrier["tools"] = list(tools)
    return turns


def split_tools(chat: Chat) -> tuple[list[Message], list[Any]]:
    """Undo `with_tools`: return the bare messages, and each tool definition once."""
    messages: list[Message] = []
    tools: list[Any] = []
    for turn in chat:
        if isinstance(turn.get("tools"), list):
            tools += [tool for tool in turn["tools"] if tool not in tools]
            turn = {key: value for key, value in turn.items() if key != "tools"}
        messages.append(turn)
    return messages, tools


def up_to_each_reply(chat: Chat) -> list[Chat]:
    """Cut a chat after each assistant turn that is training data. OpenAI's `"weight": 0` marks one that is not."""
    return [
        chat[: index + 1] for index, turn in enumerate(chat) if index and has_output(turn) and turn.get("weight") != 0
    ]


def has_output(turn: Message) -> bool:
    """Tell whether a turn is the assistant's, and says something or calls a tool."""
    return turn.get("role") == "assistant" and bool(str(turn.get("content") or "").strip() or turn.get("tool_calls"))


def as_turns(prompt: Any) -> list[Message]:
    """Give the prompt as a list of messages. The list is empty if the prompt is token ids."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence):
        return []
    return [turn for turn in prompt if isinstance(turn, Mapping)]


def question_and_answer(chat: Chat) -> tuple[str, str]:
    """Give the last user turn and the final reply. The system prompt is left out, as it could sway a judge."""
    if not ends_in_reply(chat):
        raise InputError("a judge reads chats that end in an assistant's reply")
    questions = [turn.get("content") or "" for turn in chat if turn.get("role") == "user"]
    question = questions[-1] if questions else ""
    answer = chat[-1].get("content") or ""
    return question, answer


def ends_in_reply(prompt: Any) -> bool:
    last = prompt[-1] if isinstance(prompt, Sequence) and prompt else None
    return isinstance(last, Mapping) and last.get("role") == "assistant"
