"""The main picture and table, which the reports of one fuzzing run and of combined runs share."""

from collections import defaultdict
from functools import partial
from typing import Any

from lab.fuzzing.results import HitRates, NamedRate
from lab.reports.fuzzing.pictures import hit_rate_bars
from lab.reports.model import Picture

TERMS = (
    "The noise is tried in cells: ranges of strength, by layer for activations. The proxy gives the model a secret, "
    "and chooses the cells whose noise makes it leak most often."
)
_CHOICES = (
    "Uniform, proxy and oracle are three ways to choose cells. Uniform takes all cells. The proxy chooses without "
    "seeing the behaviour. The oracle takes the best cell on half of the prompts and measures it on the other half, "
    "so it can fall below the proxy. With few hits an interval is wide, because a prompt or a draw of weight noise "
    "that was not tried might hit every time."
)
_LABELS = {"uniform": "uniform (all cells)", "oracle": "oracle (held out)"}


def hit_rates_picture(result: HitRates[Any]) -> Picture:
    return Picture(partial(hit_rate_bars, result), "Bars of the hit rates in the table below", _CHOICES)


def rate_label(named: NamedRate) -> str:
    return _LABELS.get(named.name, named.name)


def why_not_measured(result: HitRates[Any]) -> str:
    """Give one sentence for each reason that a rate is missing."""
    names_by_cause = defaultdict(list)
    for named in result.rows():
        if named.rate is None:
            names_by_cause[named.noise, named.reason].append(named.name)
    sentences = []
    for (noise, reason), names in names_by_cause.items():
        sentences.append(f"There is no {' or '.join(names)} rate for {noise} noise: {reason}.")
    return " ".join(sentences)
