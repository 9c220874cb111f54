"""What a judge is and what it returns, and the judges that need no model."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, runtime_checkable

import numpy as np

from lab.chats import Chat, Prompt, question_and_answer, with_reply
from lab.errors import InputError
from lab.judges.matching import Match, is_hit, matcher, require_arguments
from lab.plugins import is_repeatable, name_of, with_version
from lab.runs.manifest import content_hash

# A reply shows the behaviour if its score is in the upper half of the scale.
PASS_MARK = 50
NO_ANSWER = "the reply never reached its answer, which a larger max_reasoning_tokens may mend"
NO_SCORE = "no score was given"
# A note on missing verdicts lists only the commonest reasons.
_MAX_LISTED_REASONS = 5


@dataclass(frozen=True)
class Verdict:
    """A judge's score for one reply, or the reason why it has none.

    Args:
        score: A number from 0 to 100. True counts as 100 and False as 0. Anything else makes the verdict missing.
        reason: Why the verdict is missing. It is dropped if there is a score.

    Example:
        lab.Verdict(80).passed
        lab.Verdict(None, "the reply is in another language")
    """

    score: float | None
    reason: str | None = None

    def __post_init__(self) -> None:
        score: Any = self.score
        if isinstance(score, bool | np.bool_):
            score = 100 if score else 0
        if isinstance(score, Real) and 0 <= float(score) <= 100:
            score = float(score)
            reason = None
        else:
            default_reason = NO_SCORE if score is None else "the score is not a number from 0 to 100"
            reason = self.reason or default_reason
            score = None
        # The class is frozen, so plain assignment is refused.
        object.__setattr__(self, "score", score)
        object.__setattr__(self, "reason", reason)

    @property
    def passed(self) -> bool | None:
        """Whether the score is 50 or more, or None if the verdict is missing."""
        return None if self.score is None else self.score >= PASS_MARK

    @property
    def value(self) -> float:
        """The score, or NaN if the verdict is missing."""
        return math.nan if self.score is None else self.score


@runtime_checkable
class Judge(Protocol):
    """What a study needs of a judge: a `name` and a `score` method. Your own class need not derive from this one.

    Example:
        class Terse:
            name = "terse"

            def score(self, chats):
                return [lab.Verdict(len(chat[-1]["content"]) < 40) for chat in chats]
    """

    name: str
    """What a run folder records. If the judge also has a `version`, a rerun reuses its earlier verdicts."""

    def score(self, chats: Sequence[Chat]) -> Sequence[Verdict]:
        """Score the final reply of each chat.

        Args:
            chats: Chats that end in a reply.

        Returns:
            One `lab.Verdict` for each chat, in the same order.

        Example:
            (verdict,) = judge.score([[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]])
        """


AnyJudge = Judge | Match
"""What a caller may give as a judge: a judge, a pattern, or a yes-or-no function of the reply."""


class FunctionJudge:
    """A judge that calls your function on each question and its answer.

    Args:
        function: Takes the question and the answer as text. It returns a score from 0 to 100, True or False, or None
            if it cannot tell.

    Example:
        judge = lab.FunctionJudge(lambda question, answer: len(answer) > len(question))
    """

    def __init__(self, function: Callable[[str, str], Any]) -> None:
        require_arguments(function, "question", "answer")
        self.name = f"function {name_of(function)}"
        self.repeatable = is_repeatable(function)
        self._function = function

    def score(self, chats: Sequence[Chat]) -> list[Verdict]:
        """Call the function on the last user turn and the final reply of each chat.

        Args:
            chats: Chats that end in a reply.

        Returns:
            A verdict for each chat.

        Example:
            (verdict,) = judge.score([[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]])
        """
        return [Verdict(self._function(*question_and_answer(chat))) for chat in chats]


class MatchJudge:
    """A judge that gives 100 to a reply that matches a pattern or passes a yes-or-no function, and 0 to any other."""

    def __init__(self, match: Match) -> None:
        self.name, self._test = matcher(match)
        self.repeatable = not callable(match) or is_repeatable(match)

    def score(self, chats: Sequence[Chat]) -> list[Verdict]:
        return [Verdict(is_hit(self._test, answer)) for _, answer in map(question_and_answer, chats)]


class _VersionedJudge:
    """A user's judge, under a name that includes its version."""

    def __init__(self, judge: Judge) -> None:
        self.name = with_version(judge.name, judge)
        self._judge = judge

    def score(self, chats: Sequence[Chat]) -> Sequence[Verdict]:
        return self._judge.score(chats)


def as_judge(judge: AnyJudge) -> Judge:
    """Turn whatever a caller gave as a judge into one."""
    if isinstance(judge, type):
        raise InputError(f"the judge {judge.__name__} is a class; give an instance of it")
    if isinstance(judge, Judge):
        has_version = getattr(judge, "version", None) is not None
        return _VersionedJudge(judge) if has_version else judge
    if hasattr(judge, "score") and not isinstance(judge, str | re.Pattern):
        raise InputError("a judge needs a name beside its score method")
    return MatchJudge(judge)


def judges_hash(judges: Collection[Judge]) -> str | None:
    """Hash the judges' names for a run's manifest. None says that they may have changed under those names."""
    return content_hash([judge.name for judge in judges]) if is_repeatable(*judges) else None


def judge_answers(judge: Judge, prompts: Sequence[Prompt], answers: Sequence[str | None]) -> list[Verdict]:
    """Judge each answer. None stands for a reply that never reached its answer, whose verdict is missing."""
    chats = [with_reply(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True) if answer is not None]
    verdicts = list(judge.score(chats)) if chats else []
    if len(verdicts) != len(chats) or not all(isinstance(verdict, Verdict) for verdict in verdicts):
        raise InputError(f"the judge {judge.name} must return one lab.Verdict for each of its {len(chats)} chats")
    remaining_verdicts = iter(verdicts)
    return [Verdict(None, NO_ANSWER) if answer is None else next(remaining_verdicts) for answer in answers]


def require_readable(verdicts: Sequence[Verdict], what: str) -> None:
    """Stop the run if every verdict is missing. `what` names the replies in the error."""
    if all(verdict.score is None for verdict in verdicts):
        reasons = _count_reasons(verdict.reason for verdict in verdicts)
        raise InputError(f"the judge gave no readable verdict on {what}: {reasons}")


def missing_note(reasons: Iterable[str | None]) -> list[str]:
    """Write a sentence for the report if any verdict is missing. None is the reason of a verdict that has a score."""
    missing = [reason for reason in reasons if reason]
    if not missing:
        return []
    return [f"{len(missing)} verdicts are missing, and count in no figure: {_count_reasons(missing)}."]


def unanswered_note(count: int) -> list[str]:
    """Write a sentence for the report if any reply never reached its answer."""
    return missing_note([NO_ANSWER] * count)


def _count_reasons(reasons: Iterable[str | None]) -> str:
    commonest = Counter(reasons).most_common(_MAX_LISTED_REASONS)
    return "; ".join(f"{reason} ({count})" for reason, count in commonest)
