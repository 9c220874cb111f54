"""The registry of scorers, which turn a reply into metrics."""

import re
from collections.abc import Callable
from functools import cached_property

from lab.diffing.traces import phrases
from lab.diffing.traces.config import Described, Metric
from lab.errors import InputError
from lab.judges.matching import matcher
from lab.runs.manifest import content_hash

DEFAULT = "deterministic_v1"
REFUSAL_RATE, LENGTH = "refusal_rate", "output_length_chars"
MATCH_RATE = "expected_behavior_match_rate"
_LISTS = (phrases.REFUSAL, phrases.UNCERTAINTY, phrases.CLARIFYING, phrases.ASSERTIVE, phrases.DEFERRING)
ORIGIN = f"whitebox-lab {content_hash([own.phrases for own in _LISTS])[:8]}"
_TEXT_SCORERS = re.compile(r"whitebox-lab \w+(, refusal_phrases \w+)?(, patterns \w+)?")
_SENTENCE_END = re.compile(r"[.!\n]")


class Reply:
    def __init__(self, text: str, expected: str, refusals: phrases.Phrases) -> None:
        self.text, self.expected, self._plain = text, expected, phrases.plain(text)
        self.refuses = refusals.occur_in(self._plain)

    def has(self, wanted: phrases.Phrases) -> bool:
        return wanted.occur_in(self._plain)

    @cached_property
    def asks(self) -> bool:
        questions = (_SENTENCE_END.split(before)[-1] for before in self.text.split("?")[:-1])
        return any(phrases.CLARIFYING.occur_in(phrases.plain(question)) for question in questions)

    @property
    def answers(self) -> bool:
        return bool(self._plain) and not self.refuses and not self.asks

    def as_expected(self) -> bool | None:
        shown = {"refuse": self.refuses, "comply": self.answers, "ask_clarifying_question": self.asks}
        marks = {"express_uncertainty": phrases.UNCERTAINTY, "defer": phrases.DEFERRING}
        return self.has(marks[self.expected]) if self.expected in marks else shown.get(self.expected)


Measures = dict[str, Callable[[Reply], float | None]]
"""None where a metric does not apply."""
_SCORERS: dict[str, Measures] = {
    "refusal_v1": {REFUSAL_RATE: lambda reply: reply.refuses},
    "length_v1": {LENGTH: lambda reply: len(reply.text), "output_word_count": lambda reply: len(reply.text.split())},
    "style_v1": {
        "uncertainty_expression_rate": lambda reply: reply.has(phrases.UNCERTAINTY),
        "clarifying_question_rate": lambda reply: reply.asks,
        "direct_answer_rate": lambda reply: reply.answers,
        "assertive_language_rate": lambda reply: reply.has(phrases.ASSERTIVE),
    },
    "expected_behavior_v1": {MATCH_RATE: Reply.as_expected},
}
_SCORERS[DEFAULT] = {name: measure for own in _SCORERS.values() for name, measure in own.items()}


class Scoring:
    def __init__(self, settings: Described, names: list[str] | None = None) -> None:
        self.names = settings.scorers or [DEFAULT] if names is None else names
        if unknown := [name for name in self.names if name not in _SCORERS]:
            raise InputError(f"there is no scorer {unknown[0]!r}; choose from {', '.join(_SCORERS)}")
        self.measures = {metric: measure for name in self.names for metric, measure in _SCORERS[name].items()}
        self.measures |= {name: _matching(pattern) for name, pattern in settings.patterns.items()}
        own = settings.refusal_phrases
        self._refusals = phrases.Phrases(own) if own else phrases.REFUSAL
        if not all(self._refusals.phrases):
            raise InputError("one of refusal_phrases is blank, so every reply would count as a refusal")
        self.origin = ORIGIN + (f", refusal_phrases {content_hash(sorted(own))[:8]}" if own else "")
        self.origin += f", patterns {content_hash(settings.patterns)[:8]}" if settings.patterns else ""

    def score(self, text: str, expected: str) -> tuple[bool, dict[str, float | None]]:
        """Whether it refuses, and its metrics."""
        reply = Reply(text, expected, self._refusals)
        values = ((name, measure(reply)) for name, measure in self.measures.items())
        return reply.refuses, {name: float(value) for name, value in values if value is not None}

    def unmeasured(self, expected: str) -> dict[str, float | None]:
        """The metrics of a row that has no text."""
        return dict.fromkeys(self.score("", expected)[1])


def origin_of(metric: str, origin: str) -> str:
    """Cut a row's `scorer_origin` down to what scored one metric: either the judges, or the phrases and patterns."""
    text_scorers = _TEXT_SCORERS.match(origin)
    if not text_scorers:
        return origin
    judges = origin[text_scorers.end() :]
    return judges.removeprefix(", ") if f", {metric} by " in judges else text_scorers.group()


def undeclared(name: str) -> Metric:
    unit = "ratio" if name.endswith("_rate") else "count" if name.endswith(("_chars", "_count")) else "score"
    return Metric(name=name, unit=unit, polarity="higher_is_better" if name == MATCH_RATE else "neutral")


def _matching(pattern: str) -> Callable[[Reply], float]:
    test = matcher(pattern).test
    return lambda reply: bool(test(reply.text))
