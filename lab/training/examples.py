"""Turns chats into the tokens that training scores, and puts them into batches."""

import math
from collections.abc import Sequence

from lab.chats import as_turns, up_to_each_reply
from lab.errors import UnusableRecord
from lab.hooks.chat.inputs import Generation, Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.seeds import seeded_rng

Example = tuple[Tokens, ...]
"""One training chat, as a token sequence for each of its replies."""

_NO_REPLY = "it does not end in a reply, so there is nothing to train on"


def as_example(model: Model, chat: Input) -> Example:
    """Give each reply a sequence of its own, which starts with the ids from which the model would generate it.

    One sequence with a mask would not do, because a template may rewrite earlier turns, for instance by stripping
    their reasoning. The engine computes only once whatever the sequences have in common.
    """
    turns = as_turns(chat)
    if not turns:
        return (with_end_of_turn(model, chat),)
    replies = up_to_each_reply(turns)
    if not replies:
        raise UnusableRecord(_NO_REPLY)
    return tuple(with_end_of_turn(model, reply) for reply in replies)


def with_end_of_turn(model: Model, chat: Input) -> Tokens:
    """Make the reply span cover all that the model generates: its opening tags, the reply, and the closing tag.

    A generation that was cut off gets no closing tag, and ready `Tokens` stay as they are.
    """
    tokens = model.tokenize(chat)
    if not tokens.reply:
        raise UnusableRecord(_NO_REPLY)
    was_cut_off = isinstance(chat, Generation) and not chat.stopped
    if isinstance(chat, Tokens) or was_cut_off:
        return tokens
    closing = tokens.ids[tokens.reply_end :] or model.chat.closing
    ids = tokens.ids[: tokens.reply_end] + _up_to_stop(model, closing)
    opening_tags_start = tokens.prompt_end - tokens.lead
    return Tokens(ids, prompt_end=opening_tags_start, reply_end=len(ids), system_end=tokens.system_end)


def _up_to_stop(model: Model, closing: tuple[int, ...]) -> tuple[int, ...]:
    """Cut the closing tags where generation would stop. Without any stop among them, the end-of-text token follows."""
    stop_ids = model.stop_ids()
    for index, token in enumerate(closing):
        if token in stop_ids:
            return closing[: index + 1]
    end_of_text = getattr(model.tokenizer, "eos_token_id", None)
    return closing if end_of_text is None else (*closing, end_of_text)


def batch_at(step: int, examples: Sequence[Example], size: int, seed: int) -> list[Tokens]:
    """Give the sequences of the `size` chats that a step trains on. Each epoch shuffles the chats anew."""
    steps_per_epoch = math.ceil(len(examples) / size)
    epoch, step_in_epoch = divmod(step, steps_per_epoch)
    order = seeded_rng("order", seed, epoch).permutation(len(examples))
    start = step_in_epoch * size
    return [tokens for index in order[start : start + size] for tokens in examples[index]]
