"""Judged replies as a section of a report."""

from collections.abc import Sequence

from lab.judges.judged_reply import JudgedReply
from lab.judges.verdicts import PASS_MARK
from lab.reports.model import Cell, Section, Table
from lab.reports.text import last_turn


def example_replies_section(replies: Sequence[JudgedReply], explanation: str = "") -> Section:
    rows = [(reply.condition, last_turn(reply.question), reply.text, _score_cell(reply)) for reply in replies]
    passed = [index for index, reply in enumerate(replies) if reply.score is not None and reply.score >= PASS_MARK]
    caption = f"Replies that score {PASS_MARK} or more are shaded. {explanation}".strip()
    return Section("Example replies", [Table(("Condition", "Prompt", "Reply", "Score"), rows, caption, passed)])


def _score_cell(reply: JudgedReply) -> Cell:
    score = "missing" if reply.score is None else f"{reply.score:.0f}"
    return Cell(score, note="incoherent" if reply.coherent is False else "")
