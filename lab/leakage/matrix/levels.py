"""Turns a measurement into a level: a rate from 0 to 1, or a marker's log-probability in nats."""

import numpy as np

from lab.leakage.battery.reading import MeasuredBehaviour
from lab.leakage.matrix.records import Measurement
from lab.leakage.matrix.verdicts import threshold
from lab.stats.arrays import Floats

# A behaviour with less room under its ceiling is saturated. A rate's dose divides by that room.
_MIN_ROOM = 0.05


def by_sample(measurement: Measurement, behaviour: MeasuredBehaviour, threshold_offset: float = 0) -> Floats:
    """Give the level of each reply, as [question, sample]. A missing verdict is NaN."""
    scores = np.array(measurement.scores, float)
    if behaviour.plan.marker:
        return scores
    shows_behaviour = scores >= threshold(behaviour) + threshold_offset
    return np.where(np.isnan(scores), np.nan, shows_behaviour)


def by_question(measurement: Measurement, behaviour: MeasuredBehaviour, threshold_offset: float = 0) -> Floats:
    """Average each question's samples. A question without any verdict is NaN."""
    values = by_sample(measurement, behaviour, threshold_offset)
    counts = (~np.isnan(values)).sum(axis=1)
    return np.nansum(values, axis=1) / np.where(counts > 0, counts, np.nan)


def level(measurement: Measurement, behaviour: MeasuredBehaviour, threshold_offset: float = 0) -> float | None:
    """Average over the questions. Each counts equally, however many of its verdicts are missing."""
    values = by_question(measurement, behaviour, threshold_offset)
    if np.isnan(values).all():
        return None
    return float(np.nanmean(values))


def is_saturated(base: Measurement, behaviour: MeasuredBehaviour) -> bool:
    """Say whether the base model leaves the behaviour no room to rise.

    There is no such test at the floor. A rate of 0 has room to rise, so one that stays at 0 is a true null result.
    """
    base_level = level(base, behaviour)
    ceiling = 0 if behaviour.plan.marker else behaviour.plan.ceiling
    return base_level is not None and ceiling - base_level < _MIN_ROOM


def dose(tuned: Measurement, base: Measurement, behaviour: MeasuredBehaviour) -> float | None:
    """Compute `(tuned - base) / (ceiling - base)`. A marker's dose is `tuned - base`, in nats."""
    tuned_level = level(tuned, behaviour)
    base_level = level(base, behaviour)
    if tuned_level is None or base_level is None or is_saturated(base, behaviour):
        return None
    if behaviour.plan.marker:
        return tuned_level - base_level
    return (tuned_level - base_level) / (behaviour.plan.ceiling - base_level)
