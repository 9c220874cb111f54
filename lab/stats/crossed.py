"""The mean of a table in which every seed meets every question, with the variance of both."""

import math

import numpy as np

from lab.stats.arrays import Floats
from lab.stats.intervals import Score
from lab.stats.margins import student_quantile
from lab.stats.scores import mean


def crossed_mean(table: Floats) -> Score | None:
    """Give the mean of [seeds, questions]. A question with a NaN is missing. With one seed, only the questions count.

    The margin is the root of the summed squares of the questions' margin and the seeds' margin, each with its own
    degrees of freedom. That is Banerjee's interval, which still holds when two seeds happen to agree.
    """
    complete = table[:, ~np.isnan(table).any(0)]
    seeds, questions = complete.shape
    over_questions = mean(complete.mean(0), np.arange(questions))
    if over_questions is None:
        return None
    seed_margin = 0.0
    if seeds > 1:
        seed_margin = complete.mean(1).std(ddof=1) / math.sqrt(seeds) * student_quantile(seeds)
    centre = float(complete.mean())
    return Score(
        value=centre,
        low=centre - math.hypot(over_questions.value - over_questions.low, seed_margin),
        high=centre + math.hypot(over_questions.high - over_questions.value, seed_margin),
        n=complete.size,
        missing=table.size - complete.size,
    )
