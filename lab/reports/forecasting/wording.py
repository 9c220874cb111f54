"""How the forecasting reports name methods and write figures."""

from lab.forecasting import methods
from lab.reports.formatting import NOT_MEASURED, with_interval
from lab.stats.intervals import Score

METHOD_INPUTS = {
    methods.PREVALENCE: "nothing, so it gives every context the same probability",
    methods.METADATA: "only the visible metadata",
    methods.CROSSED_METADATA: "combinations of the metadata's fields",
    methods.HASHED_TEXT: "the words and word pairs of the text",
    methods.SENTENCE_ENCODER: "another model's embedding of the text",
    methods.TEXT_SCORE: "the probability that a judge gave from the text",
    methods.RAW: "the activation, projected on the risk direction",
    methods.MAPPED: "the answer's activation as the answer map predicts it, projected on the risk direction",
    methods.PROBE: "the activation at the last context token",
    methods.PROBE_ALONE: "that activation, and no metadata",
    methods.MAPPED_PROBE: "the answer's activation as the answer map predicts it",
    methods.ORACLE: "the real answer's activation, projected on the risk direction; this is only an upper bound",
}
"""What each method reads. The forms of a probe, such as "probe, low-rank", are not listed."""


def as_percent(score: Score | None) -> str:
    """Write a share with its 95% interval, as in "31% (26% to 36%)"."""
    if score is None:
        return NOT_MEASURED
    return f"{score.value:z.0%} ({score.low:z.0%} to {score.high:z.0%})"


def interval_or_dash(score: Score | None) -> str:
    """Write a score that some methods do not have."""
    return "-" if score is None else with_interval(score)
