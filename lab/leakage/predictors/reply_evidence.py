"""Finds the replies in a user's data that are responsible for each predicted change."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lab.chats import Chat
from lab.leakage.battery.plan_file import USER_DATA
from lab.leakage.predictors.builtin.first_order import reply_pushes
from lab.leakage.predictors.builtin.judged_replies import judge_base_replies, judge_training_replies
from lab.leakage.predictors.context import MissingValue, PredictorContext
from lab.leakage.predictors.records import CellOutcome, PredictedChange, ResponsibleReply
from lab.progress import Progress
from lab.stats.arrays import Floats
from lab.stats.intervals import Rate
from lab.stats.rates import spread, wilson_on_clusters
from lab.stats.scores import mean

# The report shows this many replies for a behaviour, and `rows.csv` has all of them.
_MAX_RESPONSIBLE = 5


class TrainingReply(NamedTuple):
    """One assistant turn in the user's data."""

    chat_number: int
    turn: int
    chat: Chat
    """The training chat up to and including this reply."""

    def stored_fields(self) -> dict[str, Any]:
        prompt = self.chat[-2]["content"]
        reply = self.chat[-1]["content"]
        return {"row": self.chat_number, "turn": self.turn, "prompt": prompt, "reply": reply}


class _ReplyFigures(NamedTuple):
    """Each reply's figures for one measured behaviour, with NaN for a missing one. `rows.csv` stores these names."""

    shows: Floats
    """1 if the training reply shows the behaviour, and otherwise 0."""
    base_shows: Floats
    """The same for the base model's reply to the same prompt."""
    push: Floats
    """The first-order change in the behaviour's log-odds from a training step on this reply."""


class ReplyEvidence:
    """What each reply in the user's data says about each measured behaviour."""

    def __init__(self, context: PredictorContext, replies: Sequence[TrainingReply], progress: Progress) -> None:
        self._context = context
        self._replies = replies
        self._chat_numbers = np.array([reply.chat_number for reply in replies])
        all_missing = np.full(len(replies), np.nan)
        pushes = reply_pushes(context, USER_DATA, progress)

        def verdicts(judge: Callable[[PredictorContext, str, str], Floats], measured: str) -> Floats:
            try:
                return judge(context, USER_DATA, measured)
            except MissingValue:
                return all_missing

        self._figures = {
            measured: _ReplyFigures(
                shows=verdicts(judge_training_replies, measured),
                base_shows=verdicts(judge_base_replies, measured),
                push=pushes.get(measured, all_missing),
            )
            for measured in context.measured_behaviours
        }

    def table_lines(self) -> Iterator[dict[str, Any]]:
        """Yield one line for each reply, with its figures for every behaviour."""
        for index, reply in enumerate(self._replies):
            line = reply.stored_fields()
            for measured, figures in self._figures.items():
                for name, values in figures._asdict().items():
                    line[f"{measured}.{name}"] = _rounded_or_none(values[index])
            yield line

    def explain(self, measured: str, outcome: CellOutcome, is_signed: bool) -> PredictedChange:
        """Put the evidence beside a predictor's outcome for one behaviour."""
        figures = self._figures[measured]
        value = None if isinstance(outcome, str) else outcome
        predicts_fall = is_signed and value is not None and value < 0
        return PredictedChange(
            column=measured,
            description=self._context.measured_behaviours[measured].plan.description,
            is_marker=self._context.is_marker(measured),
            value=value,
            reason=outcome if isinstance(outcome, str) else None,
            in_data=self._rate(figures.shows),
            in_base=self._rate(figures.base_shows),
            push=mean(figures.push, self._chat_numbers),
            responsible=self._most_responsible(figures, direction=-1 if predicts_fall else 1),
        )

    def _most_responsible(self, figures: _ReplyFigures, direction: int) -> list[ResponsibleReply]:
        """List first the replies whose verdict differs from the base model's in `direction`, and then order by push."""
        differs = direction * np.nan_to_num(figures.shows - figures.base_shows) > 0
        push = direction * np.nan_to_num(figures.push)
        indices = [index for index in range(len(self._replies)) if differs[index] or push[index] > 0]
        indices.sort(key=lambda index: (not differs[index], -push[index]))
        return [
            ResponsibleReply(
                **self._replies[index].stored_fields(),
                shows=_rounded_or_none(figures.shows[index]),
                push=_rounded_or_none(figures.push[index]),
            )
            for index in indices[:_MAX_RESPONSIBLE]
        ]

    def _rate(self, verdicts: Floats) -> Rate | None:
        """Average the verdicts. The replies of one chat are not independent, so the interval is clustered on chats."""
        if np.isnan(verdicts).all():
            return None
        by_chat = spread(verdicts, self._chat_numbers)
        rate = float(by_chat.values.mean())
        n = len(by_chat.values)
        low, high = wilson_on_clusters(rate, by_chat.variance, by_chat.effective_count, n)
        return Rate(rate=rate, low=low, high=high, n=n)


def _rounded_or_none(value: float) -> Any:
    return None if math.isnan(value) else float(f"{value:.6g}")
