"""Generates replies in which the reasoning and the answer each have a budget of their own."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from torch import Tensor

from lab.hooks.chat.reasoning import ReplyFormat, ReplyLimits, ReplyParser
from lab.hooks.chat.stop_strings import StopStrings
from lab.hooks.engine.protocol import Engine, RawReply
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Row


class ParsedReply(NamedTuple):
    """A finished reply. Its parser holds its tokens, and tells its reasoning from its answer."""

    parser: ReplyParser
    stopped: bool
    activations: dict[int, Tensor]


def generate_replies(
    engine: Engine,
    rows: Sequence[Row],
    reply_format: ReplyFormat,
    limits: ReplyLimits,
    stop_ids: Collection[int],
    stop_strings: Sequence[StopStrings | None],
    read: Read | None,
) -> list[ParsedReply]:
    """Generate a reply for each row.

    Room for reasoning makes batches much smaller. So a row gets it only if its prompt opens a think block, or if a
    first short try shows that the model opens one itself. The second try draws the same random numbers as the first.
    """
    open_tags = cache(reply_format.open_tags)
    new_parsers = []
    reasoning_budgets = []
    for row, stop in zip(rows, stop_strings, strict=True):
        budget = _reasoning_budget(engine, row, limits)
        row_limits = ReplyLimits(limits.answer_tokens, budget)
        new_parsers.append(partial(ReplyParser, reply_format, open_tags(row.tokens.ids), row_limits, stop))
        reasoning_budgets.append(budget)

    replies: dict[int, ParsedReply] = {}
    not_yet_thinking = [index for index, row in enumerate(rows) if open_tags(row.tokens.ids) is None]
    if not_yet_thinking:
        # In the first try, only a stop string can end a row early, so the other rows need no parser.
        first_rows = [
            replace(rows[index], new_parser=new_parsers[index]) if stop_strings[index] else rows[index]
            for index in not_yet_thinking
        ]
        first_tries = engine.generate(first_rows, limits.answer_tokens, stop_ids, read)
        for index, reply in zip(not_yet_thinking, first_tries, strict=True):
            parsed = _parse(reply, new_parsers[index]())
            if parsed.stopped or parsed.parser.is_full:
                replies[index] = parsed

    thinking_by_budget = defaultdict(list)
    for index, budget in enumerate(reasoning_budgets):
        if index not in replies:
            thinking_by_budget[budget].append(index)
    for budget, indices in thinking_by_budget.items():
        thinking = [replace(rows[index], new_parser=new_parsers[index]) for index in indices]
        long_replies = engine.generate(thinking, limits.answer_tokens + budget, stop_ids, read)
        for index, reply in zip(indices, long_replies, strict=True):
            replies[index] = _parse(reply, new_parsers[index]())
    return [replies[index] for index in range(len(rows))]


def _reasoning_budget(engine: Engine, row: Row, limits: ReplyLimits) -> int:
    """Give the row as many tokens for reasoning as fit the context of every model that runs it."""
    budget = limits.reasoning_tokens
    for runner in (engine.local, *filter(None, row.references)):
        if runner.anatomy.context:
            budget = min(budget, runner.anatomy.context - len(row.tokens.ids) - limits.answer_tokens)
    return budget


def _parse(reply: RawReply, parser: ReplyParser) -> ParsedReply:
    """Feed a reply to its parser. The local engine ends a row when the parser is done, but vLLM's are cut here."""
    ended_its_turn = reply.stopped
    for token in reply.ids:
        parser.add(token)
        if parser.is_done:
            ended_its_turn = False
            break
    return ParsedReply(parser, ended_its_turn or parser.stop_position() is not None, reply.activations)
