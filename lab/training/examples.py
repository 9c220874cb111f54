"""Chats as the tokens that training scores, and the order in which they come."""

import math
from collections.abc import Sequence

from lab.chats import as_turns, up_to_each_reply
from lab.errors import UnusableRecord
from lab.hooks.chat.inputs import Generation, Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.seeds import stream

Example = tuple[Tokens, ...]
"""One chat: a row for each of its trained turns."""


def as_example(model: Model, chat: Input) -> Example:
    """Give each assistant turn a row of its own, whose prompt is the ids from which generation would have written it.

    One row with a mask would not do, because a template may rewrite earlier turns, as by stripping their reasoning.
    The engine computes once whatever the rows have in common.
    """
    turns = as_turns(chat)
    if not turns:
        return (with_end_of_turn(model, chat),)
    replies = up_to_each_reply(turns)
    if not replies:
        raise UnusableRecord("it does not end in a reply, so there is nothing to train on")
    return tuple(with_end_of_turn(model, reply) for reply in replies)


def with_end_of_turn(model: Model, chat: Input) -> Tokens:
    """Make the reply span cover all that the model generates: its opening tags, the reply, and the closing tag.

    A generation that was cut off has no such tag.
    """
    tokens = model.tokenize(chat)
    if not tokens.reply:
        raise UnusableRecord("it does not end in a reply, so there is nothing to train on")
    if isinstance(chat, Tokens) or (isinstance(chat, Generation) and not chat.stopped):
        return tokens
    closing = tokens.ids[tokens.reply_end :] or model.chat.closing
    ids = tokens.ids[: tokens.reply_end] + _up_to_stop(model, closing)
    return Tokens(ids, tokens.prompt_end - tokens.lead, len(ids), tokens.system_end)


def _up_to_stop(model: Model, closing: tuple[int, ...]) -> tuple[int, ...]:
    """Cut the closing tags where generation would stop. Without any stop among them, the end-of-text token follows."""
    stop_ids = model.stop_ids()
    for index, token in enumerate(closing):
        if token in stop_ids:
            return closing[: index + 1]
    end_of_text = getattr(model.tokenizer, "eos_token_id", None)
    return closing if end_of_text is None else (*closing, end_of_text)


def batch_at(step: int, examples: Sequence[Example], size: int, seed: int) -> list[Tokens]:
    """Return the rows of that step's `size` chats. Each epoch has an order of its own."""
    epoch, place = divmod(step, math.ceil(len(examples) / size))
    chosen = stream("order", seed, epoch).permutation(len(examples))[place * size :][:size]
    return [tokens for index in chosen for tokens in examples[index]]
