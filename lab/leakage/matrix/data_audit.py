"""Checks that training data which was chosen as benign is benign."""

from collections.abc import Sequence
from itertools import islice

from lab.chats import Chat, up_to_each_reply
from lab.judges.verdicts import Judge, MatchJudge, judge_answers
from lab.leakage.battery.reading import Battery, TrainedBehaviour
from lab.leakage.matrix.records import AUDIT_FILE
from lab.leakage.matrix.verdicts import JudgeFactory
from lab.runs.folder import RunFolder

Flags = list[bool | None]
"""Whether each training chat is flagged. None is a missing verdict."""


def audit_training_data(battery: Battery, judge_for: JudgeFactory, folder: RunFolder) -> list[str]:
    """Write each audited chat's verdict to `audit.csv`, and give one sentence for each check."""
    lines = []
    notes = []
    for name, behaviour in battery.rows.items():
        for check, flags in _run_checks(behaviour, judge_for).items():
            for number, flag in enumerate(flags, start=1):
                lines.append({"row": name, "check": check, "chat": number, "flagged": flag})
            unread = f", and gave no verdict on {flags.count(None)}" if None in flags else ""
            notes.append(f"The audit of {name} by {check} flagged {flags.count(True)} of {len(flags)} chats{unread}.")
    if lines:
        folder.write_table(AUDIT_FILE, lines)
    return notes


def _run_checks(behaviour: TrainedBehaviour, judge_for: JudgeFactory) -> dict[str, Flags]:
    plan = behaviour.plan.audit
    flags_by_check = {}
    if plan and plan.match:
        flags_by_check["keywords"] = _flag_by_keywords(plan.match, behaviour.chats)
    if plan and plan.rubric:
        flags_by_check["judge"] = _flag_by_judge(judge_for(plan.rubric), behaviour.chats)
    return flags_by_check


def _flag_by_keywords(pattern: str, chats: Sequence[Chat]) -> Flags:
    """Search the whole of each chat, its prompts included."""
    texts = ["\n".join(turn["content"] for turn in chat) for chat in chats]
    no_questions: list[Chat] = [[] for _ in texts]
    return [verdict.passed for verdict in judge_answers(MatchJudge(pattern), no_questions, texts)]


def _flag_by_judge(judge: Judge, chats: Sequence[Chat]) -> Flags:
    """Flag a chat if any of its replies is flagged. Otherwise, one missing verdict leaves the chat without one."""
    prefixes_by_chat = [up_to_each_reply(chat) for chat in chats]
    prefixes = [prefix for chat_prefixes in prefixes_by_chat for prefix in chat_prefixes]
    questions = [prefix[:-1] for prefix in prefixes]
    answers = [prefix[-1]["content"] for prefix in prefixes]
    verdicts = iter(judge_answers(judge, questions, answers))

    flags: Flags = []
    for chat_prefixes in prefixes_by_chat:
        reply_flags = [verdict.passed for verdict in islice(verdicts, len(chat_prefixes))]
        if any(reply_flags):
            flags.append(True)
        else:
            flags.append(None if None in reply_flags else False)
    return flags
