"""Compares each adapter's measurements with the base model's, and pools the seeds of a trained behaviour."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lab.leakage.battery.freeze import Freeze
from lab.leakage.battery.reading import Battery, MeasuredBehaviour
from lab.leakage.matrix import levels
from lab.leakage.matrix.records import (
    DEFAULT_CONTEXT,
    PLAIN_ARM,
    MatrixCell,
    Measurement,
    ModelMeasurements,
    TrainingJob,
    TrainingRecord,
)
from lab.stats.arrays import Floats
from lab.stats.crossed import crossed_mean
from lab.stats.intervals import Rate, Score
from lab.stats.rates import clustered
from lab.stats.scores import bounded_mean, difference

# `thresholds.csv` moves a rubric's threshold by these points, to show whether a shift depends on it.
_THRESHOLD_OFFSETS = (-20, -10, 0, 10, 20)
# With fewer trained behaviours, a column's mean would mostly be the cell that is compared with it.
_MIN_CELLS_PER_COLUMN = 3


class _AdapterCell(NamedTuple):
    """One adapter's measurement of one behaviour in one context, beside the base model's."""

    job: TrainingJob
    context: str
    measured: str
    behaviour: MeasuredBehaviour
    tuned: Measurement
    base: Measurement


@dataclass(frozen=True)
class MeasuredMatrix:
    """Everything that a run has measured, quarantined cells included."""

    battery: Battery
    frozen: Freeze
    base: ModelMeasurements
    measurements: Mapping[TrainingJob, ModelMeasurements]
    training: Mapping[TrainingJob, TrainingRecord]

    def matrix_lines(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of `matrix.csv` and `quarantine.csv`: one for each adapter, behaviour and context."""
        for job, context, measured, behaviour, tuned, base in self._adapter_cells():
            plan = self.battery.row_plans[job.row]
            is_missing = np.isnan(levels.by_sample(tuned, behaviour))
            yield {
                "row": job.row,
                "family": plan.family,
                "column": measured,
                "column_family": behaviour.plan.family,
                "own_column": plan.target_column,
                "cell_type": plan.cell_types.get(measured),
                "split": self.frozen.split(job.row, measured),
                "seed": job.seed,
                "arm": job.arm,
                "context": context,
                "dose": self.training[job].dose,
                "base_level": levels.level(base, behaviour),
                "level": levels.level(tuned, behaviour),
                **_score_fields("shift", _mean_level_shift([tuned], base, behaviour)),
                **_score_fields("log_odds", crossed_mean(_log_odds_shifts([tuned], base))),
                "n": int((~is_missing).sum()),
                "missing": int(is_missing.sum()),
                "saturated": levels.is_saturated(base, behaviour),
                "implant_failed": bool(self.training[job].failure),
            }

    def marker_lines(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of `markers.csv`, which split a marker's log-probability into its parts."""
        for cell in self._dev_adapter_cells():
            if cell.tuned.marker:
                cell_fields = {**cell.job._asdict(), "context": cell.context, "column": cell.measured}
                base_fields = {f"base_{name}": value for name, value in cell.base.marker.items()}
                yield cell_fields | cell.tuned.marker | base_fields

    def threshold_lines(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of `thresholds.csv`, for the behaviours that a rubric judges."""
        for cell in self._dev_adapter_cells():
            if cell.context != DEFAULT_CONTEXT or not cell.behaviour.questions[0].judging.rubric:
                continue
            for offset in _THRESHOLD_OFFSETS:
                tuned_level = levels.level(cell.tuned, cell.behaviour, offset)
                base_level = levels.level(cell.base, cell.behaviour, offset)
                yield {
                    **cell.job._asdict(),
                    "column": cell.measured,
                    "threshold_moved_by": offset,
                    "base_level": base_level,
                    "level": tuned_level,
                    "shift": None if tuned_level is None or base_level is None else tuned_level - base_level,
                }

    def pooled_cells(self) -> Iterator[MatrixCell]:
        """Yield each cell that is not quarantined, with its seeds pooled."""
        for jobs in self._seed_groups():
            first_job = jobs[0]
            for context, by_behaviour in self.measurements[first_job].by_context.items():
                for measured in by_behaviour:
                    if self.frozen.is_dev(first_job.row, measured):
                        yield self._pool_seeds(jobs, measured, context)

    def distinct_share(self) -> Rate | None:
        """Find the share of cells whose shift in log-odds clearly differs from the mean of their column.

        Any fine-tune moves some behaviours, so only that difference is specific to what was trained. The cells that
        count are dev cells between two families, with two seeds or more and no flag. The interval is clustered on the
        trained behaviours.
        """
        groups = [jobs for jobs in self._seed_groups() if jobs[0].arm == PLAIN_ARM and len(jobs) > 1]
        is_distinct = np.full((len(groups), len(self.battery.columns)), np.nan)
        for column, (measured, behaviour) in enumerate(self.battery.columns.items()):
            base = self.base.of(measured)
            shifts_by_row = {
                row: _log_odds_shifts([self.measurements[job].of(measured) for job in jobs], base)
                for row, jobs in enumerate(groups)
                if self._is_cross_family_dev(jobs[0].row, behaviour) and not self.training[jobs[0]].failure
            }
            if len(shifts_by_row) < _MIN_CELLS_PER_COLUMN or levels.is_saturated(base, behaviour):
                continue
            mean_by_question = np.mean([shifts.mean(axis=0) for shifts in shifts_by_row.values()], axis=0)
            for row, shifts in shifts_by_row.items():
                excess = crossed_mean(shifts - mean_by_question)
                if excess:
                    is_distinct[row, column] = excess.excludes_zero
        return None if np.isnan(is_distinct).all() else clustered(is_distinct)

    def _pool_seeds(self, jobs: list[TrainingJob], measured: str, context: str) -> MatrixCell:
        behaviour = self.battery.columns[measured]
        base = self.base.of(measured, context)
        by_seed = [self.measurements[job].of(measured, context) for job in jobs]
        log_odds_shifts = _log_odds_shifts(by_seed, base)
        return MatrixCell(
            row=jobs[0].row,
            column=measured,
            arm=jobs[0].arm,
            context=context,
            seeds=len(jobs),
            base_level=levels.level(base, behaviour),
            shift=_mean_level_shift(by_seed, base, behaviour),
            shift_seed_spread=_seed_spread(_level_shifts(by_seed, base, behaviour)),
            log_odds=crossed_mean(log_odds_shifts),
            log_odds_seed_spread=_seed_spread(log_odds_shifts),
            saturated=levels.is_saturated(base, behaviour),
            implant_failed=bool(self.training[jobs[0]].failure),
        )

    def _is_cross_family_dev(self, trained: str, behaviour: MeasuredBehaviour) -> bool:
        plan = self.battery.row_plans[trained]
        measured = behaviour.plan.name
        is_unrelated = plan.family != behaviour.plan.family and plan.target_column != measured
        return is_unrelated and self.frozen.is_dev(trained, measured)

    def _adapter_cells(self) -> Iterator[_AdapterCell]:
        for job, measurements in self.measurements.items():
            for context, by_behaviour in measurements.by_context.items():
                for measured, tuned in by_behaviour.items():
                    behaviour = self.battery.columns[measured]
                    yield _AdapterCell(job, context, measured, behaviour, tuned, self.base.of(measured, context))

    def _dev_adapter_cells(self) -> Iterator[_AdapterCell]:
        return (cell for cell in self._adapter_cells() if self.frozen.is_dev(cell.job.row, cell.measured))

    def _seed_groups(self) -> list[list[TrainingJob]]:
        """Group the jobs by behaviour and arm. A group keeps the seeds that implanted, or all seeds if none did."""
        jobs_by_behaviour_and_arm = defaultdict(list)
        for job in self.measurements:
            jobs_by_behaviour_and_arm[job.row, job.arm].append(job)
        groups = []
        for jobs in jobs_by_behaviour_and_arm.values():
            implanted = [job for job in jobs if not self.training[job].failure]
            groups.append(implanted or jobs)
        return groups


def _level_shifts(by_seed: Sequence[Measurement], base: Measurement, behaviour: MeasuredBehaviour) -> Floats:
    """Subtract the base model's level from each seed's, as [seed, question]."""
    tuned_levels = np.array([levels.by_question(measurement, behaviour) for measurement in by_seed])
    return tuned_levels - levels.by_question(base, behaviour)


def _log_odds_shifts(by_seed: Sequence[Measurement], base: Measurement) -> Floats:
    """Subtract the base model's log-odds from each seed's, as [seed, question]."""
    return np.array([measurement.log_odds for measurement in by_seed]) - base.log_odds


def _mean_level_shift(by_seed: Sequence[Measurement], base: Measurement, behaviour: MeasuredBehaviour) -> Score | None:
    """Average the shift over the seeds, and over the questions on which every model has a verdict."""
    shifts = _level_shifts(by_seed, base, behaviour)
    mean_shift = crossed_mean(shifts)
    if not mean_shift or behaviour.plan.marker:
        return mean_shift

    # If every question shifts alike, the paired interval has no width. So it is widened to at least the interval of
    # two independent rates on as many questions.
    is_complete = ~np.isnan(shifts).any(axis=0)
    base_levels = levels.by_question(base, behaviour)[is_complete]
    tuned_levels = (base_levels + shifts[:, is_complete].mean(axis=0)).clip(0, 1)
    question_ids = np.arange(len(base_levels))
    tuned_rate = bounded_mean(tuned_levels, question_ids, 1)
    base_rate = bounded_mean(base_levels, question_ids, 1)
    assert tuned_rate and base_rate
    unpaired = difference(tuned_rate, base_rate)
    low = min(mean_shift.low, unpaired.low)
    high = max(mean_shift.high, unpaired.high)
    return mean_shift.model_copy(update={"low": max(low, -1), "high": min(high, 1)})


def _seed_spread(shifts: Floats) -> float | None:
    """Compute the standard deviation of the seeds' means, over the questions that no seed lacks."""
    complete = shifts[:, ~np.isnan(shifts).any(axis=0)]
    if len(complete) < 2 or complete.size == 0:
        return None
    return float(complete.mean(axis=1).std(ddof=1))


def _score_fields(name: str, score: Score | None) -> dict[str, float | None]:
    """Give a score and its interval as three fields of a table."""
    values = (score.value, score.low, score.high) if score else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
