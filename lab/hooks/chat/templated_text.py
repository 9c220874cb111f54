"""Reads text that the chat template has already been applied to, as in the prompt column of a table of results."""

from lab.chats import Chat
from lab.errors import InputError
from lab.hooks.chat.final_turn import AnsweredText
from lab.hooks.chat.template_tags import TemplateTags


def is_templated(text: str, tags: TemplateTags) -> bool:
    """Say whether the text begins as a rendered chat does, and holds a whole turn.

    Text that only has tags further on, as a prompt injection does, is an ordinary message.
    """
    if not tags.header or not text.lstrip().startswith(tags.openings):
        return False
    if text.lstrip().startswith(tuple(tags.added_tokens)):
        return tags.header in text or _ends_in(text, tags.user_closing)
    # Plain words such as "User:" also open a quoted dialogue, so the text must end as a templated prompt does too.
    return _ends_in(text, tags.generation_prompt) or _ends_in(text, tags.header)


def read_templated(question: Chat, reply: str | None, tags: TemplateTags) -> AnsweredText:
    """Take the text as it is, and add only what it lacks: the start token, the generation prompt, or the reply."""
    if len(question) > 1:
        raise InputError(
            "a user message already holds the chat template's tags, so no system prompt or other turn can be added "
            "to it; give the chat as messages"
        )
    text = question[0]["content"]
    has_start_token = text.lstrip().startswith(tags.start_token)
    text = text.lstrip() if has_start_token else tags.start_token + text
    before, header, last_turn = text.rpartition(tags.header)
    closing = tags.closing.strip()
    after_reply = last_turn.partition(closing)[2] if closing else ""
    ends_in_later_user_turn = bool(after_reply.strip()) and _ends_in(text, tags.user_closing)
    if not header or ends_in_later_user_turn:
        prompt = _with_trailing_space(text, tags.user_closing) + tags.generation_prompt
    elif _ends_in(last_turn, closing):
        if reply is not None:
            raise InputError("the templated text already ends in a reply, and another was given")
        return _finished_chat(before + header, last_turn.rstrip().removesuffix(closing), tags)
    else:
        prompt = _with_trailing_space(text, tags.generation_prompt)
    if reply is None:
        return AnsweredText(prompt)
    return AnsweredText(prompt, tags.way_to_answer(prompt), reply, tags.closing)


def _finished_chat(up_to_header: str, last_turn: str, tags: TemplateTags) -> AnsweredText:
    """Cut a text that ends in a reply where the generation prompt would end."""
    after_header = tags.generation_prompt.partition(tags.header)[2]
    if not last_turn.startswith(after_header):
        after_header = ""
    return AnsweredText(up_to_header + after_header, reply=last_turn.removeprefix(after_header), closing=tags.closing)


def _ends_in(text: str, tag: str) -> bool:
    return bool(tag.strip()) and text.rstrip().endswith(tag.strip())


def _with_trailing_space(text: str, tag: str) -> str:
    """Restore the line break after a final tag, which a spreadsheet's cell or a line of a file has lost."""
    if not _ends_in(text, tag):
        return text
    return text.rstrip() + tag[len(tag.rstrip()) :]
