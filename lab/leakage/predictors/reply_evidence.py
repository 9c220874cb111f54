"""Finds the replies in a user's data that are responsible for each predicted change."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lab.chats import Chat
from lab.leakage.battery.plan_file import USER_DATA
from lab.leakage.predictors.builtin.first_order import reply_pushes
from lab.leakage.predictors.builtin.judged_replies import judge_base_replies, judge_training_replies
from lab.leakage.predictors.builtin.likelihoods import base_level
from lab.leakage.predictors.builtin.near_prompts import reply_weights, within_room
from lab.leakage.predictors.context import MissingValue, PredictorContext
from lab.leakage.predictors.records import NEEDS_OWN_QUESTIONS, CellOutcome, PredictedChange, ResponsibleReply
from lab.progress import Progress
from lab.stats.arrays import Floats
from lab.stats.intervals import Rate, Score
from lab.stats.rates import spread, wilson_around, wilson_on_clusters
from lab.stats.scores import mean, weighted_difference

# The report shows this many replies for a behaviour, and `rows.csv` has all of them.
_MAX_RESPONSIBLE = 5
# The chats that show a behaviour are odd if they are at most this share of the data. The model's own replies to the
# data's prompts must show it less than half as often.
_MAX_ODD_SHARE = 0.25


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

    def __init__(
        self, context: PredictorContext, replies: Sequence[TrainingReply], with_pushes: bool, progress: Progress
    ) -> None:
        self._context = context
        self._replies = replies
        self._chat_numbers = np.array([reply.chat_number for reply in replies])
        all_missing = np.full(len(replies), np.nan)
        pushes = reply_pushes(context, USER_DATA, progress) if with_pushes else {}

        self._why_unjudged: dict[str, str] = {}

        def verdicts(judge: Callable[[PredictorContext, str, str], Floats], measured: str) -> Floats:
            try:
                if context.measured_behaviours[measured].needs_own_questions:
                    raise MissingValue(NEEDS_OWN_QUESTIONS)
                return judge(context, USER_DATA, measured)
            except MissingValue as reason:
                self._why_unjudged[measured] = str(reason)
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
        shift = no_shift_because = None
        try:
            shift = self._shift(measured)
        except MissingValue as reason:
            no_shift_because = str(reason)
        signed_value = value if is_signed else None
        expected_change = shift.value if shift and shift.excludes_zero else signed_value
        odd_indices = self._odd_replies(figures)
        return PredictedChange(
            column=measured,
            description=self._context.measured_behaviours[measured].plan.description,
            is_marker=self._context.is_marker(measured),
            value=value,
            reason=outcome if isinstance(outcome, str) else None,
            in_data=self._rate(figures.shows),
            in_base=self._rate(figures.base_shows),
            push=mean(figures.push, self._chat_numbers),
            responsible=self._most_responsible(measured, direction=-1 if (expected_change or 0) < 0 else 1),
            shift=shift,
            no_shift_because=no_shift_because,
            odd_chats=list(dict.fromkeys(self._replies[index].chat_number for index in odd_indices)),
            odd_replies=self._stored(figures, odd_indices),
        )

    def _shift(self, measured: str) -> Score:
        """Give the value of `carry_over/near_prompts`, with an interval that is clustered on the chats."""
        context = self._context
        if measured in self._why_unjudged:
            raise MissingValue(self._why_unjudged[measured])
        figures = self._figures[measured]
        weights = reply_weights(context, USER_DATA, measured)
        change = weighted_difference(figures.shows - figures.base_shows, weights, self._chat_numbers)
        if change is None:
            raise MissingValue("fewer than two chats have verdicts")
        value, low, high = (float(weights.sum()) * end for end in (change.value, change.low, change.high))
        # A marker's level is a log-probability, so its shift here is in the share of replies that hold it.
        if not context.is_marker(measured):
            value = within_room(context, measured, value)
            # The base model's rate rests on few questions, so the room that it leaves is uncertain too.
            n_questions = len(context.measured_behaviours[measured].questions)
            base_low, base_high = wilson_around(base_level(context, measured), n_questions)
            low = float(np.clip(low, -base_high, 1 - base_high))
            high = float(np.clip(high, -base_low, 1 - base_low))
        return change.model_copy(update={"value": value, "low": low, "high": high})

    def _odd_replies(self, figures: _ReplyFigures) -> list[int]:
        """Find the few replies that show a behaviour which neither the other chats nor the model's own replies do."""
        shows = figures.shows == 1
        n_chats = len(set(self._chat_numbers))
        is_few = len(set(self._chat_numbers[shows])) <= _MAX_ODD_SHARE * n_chats
        is_new = 2 * np.count_nonzero(figures.base_shows == 1) < np.count_nonzero(shows)
        return np.flatnonzero(shows).tolist() if is_few and is_new else []

    def _most_responsible(self, measured: str, direction: int) -> list[ResponsibleReply]:
        """List first the replies whose verdict differs from the base's in `direction`. Order by push, or nearness."""
        figures = self._figures[measured]
        differs = direction * np.nan_to_num(figures.shows - figures.base_shows) > 0
        push = direction * np.nan_to_num(figures.push)
        weights = reply_weights(self._context, USER_DATA, measured)
        indices = [index for index in range(len(self._replies)) if differs[index] or push[index] > 0]
        indices.sort(key=lambda index: (not differs[index], -push[index], -weights[index]))
        return self._stored(figures, indices)

    def _stored(self, figures: _ReplyFigures, indices: Sequence[int]) -> list[ResponsibleReply]:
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
