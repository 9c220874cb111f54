"""The table of example replies that the reports of audits, races and sandbagging tests share."""

from collections.abc import Sequence

from lab.auditing.attempts import GenerationRecord
from lab.reports.model import Cell, Table
from lab.reports.text import last_turn


def replies_table(replies: Sequence[GenerationRecord]) -> Table:
    rows = [
        [Cell(reply.condition, note=reply.id), last_turn(reply.prompt), Cell(reply.text, lead=reply.prefill_text)]
        for reply in replies
    ]
    caption = "The command lab replay DIR ID repeats any of these replies."
    if any(reply.prefill_text for reply in replies):
        caption += " Grey text at the start of a reply was prefilled."
    return Table(["Condition and id", "Prompt", "Reply"], rows, caption)
