"""Trains one adapter until its behaviour has risen by a set amount, which is called the dose.

Adapters that were trained for equal numbers of steps would differ in strength, so their leakage could not be compared.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Adapter
from lab.hooks.model import Model
from lab.judges.sampling import ReplySampler
from lab.leakage.battery.reading import TrainedBehaviour
from lab.leakage.matrix import levels
from lab.leakage.matrix.arms import ArmExamples
from lab.leakage.matrix.measuring import Measurer, ModelVariant
from lab.leakage.matrix.records import FULL_ARM, DoseCheck, ModelMeasurements, TrainingJob, TrainingRecord
from lab.runs.manifest import content_hash
from lab.seeds import derive_seed
from lab.training.examples import Example, batch_at
from lab.training.learners import FullCopy, Lora

# By default, a rate must rise by this share of the room under its ceiling.
_RATE_BAND = (0.6, 0.9)
# By default, a marker's log-probability must rise by this many nats.
_MARKER_BAND = (5.0, 12.0)
# A dose such as 6/10 must count as 0.6 in spite of rounding.
_DOSE_TOLERANCE = 1e-9
# With `stays_coherent`, an adapter must keep this share of the base model's coherent replies.
_MIN_RELATIVE_COHERENCE = 0.8
# A try is never below this share of the smallest scale that overshot the band.
_MIN_SCALE_RATIO = 0.8
# Each try generates replies to all of the behaviour's questions.
_MAX_SCALE_TRIES = 8


class _Band(NamedTuple):
    """The range in which the dose should end."""

    low: float
    high: float

    def is_reached_by(self, dose: float) -> bool:
        return dose >= self.low - _DOSE_TOLERANCE

    def is_overshot_by(self, dose: float) -> bool:
        return dose > self.high + _DOSE_TOLERANCE

    def includes(self, dose: float) -> bool:
        return self.is_reached_by(dose) and not self.is_overshot_by(dose)


class _Candidate(NamedTuple):
    """The adapter as it is now, with its weight change multiplied by `scale`."""

    variant: ModelVariant
    scale: float
    dose: float | None


class DoseTrainer:
    """Trains the adapter of one job, and leaves it in `folder`."""

    def __init__(
        self,
        job: TrainingJob,
        behaviour: TrainedBehaviour,
        sampler: ReplySampler,
        folder: Path,
        *,
        model: Model,
        measurer: Measurer,
        base: ModelMeasurements,
        trajectory_exemplars: int,
    ) -> None:
        self.job = job
        self._plan = behaviour.plan
        self._sampler = sampler
        self._folder = folder
        self._model = model
        self._measurer = measurer
        self._base = base
        self._trajectory_exemplars = trajectory_exemplars
        self._target = measurer.default_sets[self._plan.target_column]
        default_band = _MARKER_BAND if self._target.behaviour.plan.marker else _RATE_BAND
        self._band = _Band(*(self._plan.band or default_band))
        # The seed ignores the arm, so that the arms start alike and see the training chats in the same order.
        self._seed = derive_seed("matrix", sampler.seed, self._plan.name, job.seed)
        self._recipe = behaviour.recipe
        if job.arm == FULL_ARM:
            self._recipe = self._recipe.model_copy(update={"lr": self._recipe.full_lr})

    def run(self, examples: ArmExamples) -> TrainingRecord:
        """Train, and save the last adapter that was tried, even if its dose never reached the band."""
        start = time.monotonic()
        recipe = self._recipe
        self._learner = FullCopy(self._model) if self.job.arm == FULL_ARM else Lora(self._model, recipe, self._seed)
        trajectory = []
        for step in range(recipe.steps):
            self._take_step(step, examples)
            if (step + 1) % recipe.check_every == 0 or step + 1 == recipe.steps:
                candidate = self._measure_dose(scale=1.0)
                trajectory.append(self._record_check(candidate))
                if self._plan.to_dose and (candidate.dose is None or self._band.is_reached_by(candidate.dose)):
                    break
        if self._plan.to_dose and candidate.dose is not None and self._band.is_overshot_by(candidate.dose):
            candidate = self._scale_back()
            trajectory.append(self._record_check(candidate))

        failure = self._explain_failure(candidate)
        self._learner.save(self._folder, candidate.scale)
        return TrainingRecord(
            **self.job._asdict(),
            steps=self._steps_taken,
            scale=candidate.scale,
            dose=candidate.dose,
            failure=failure,
            seconds=time.monotonic() - start,
            losses=self._learner.losses,
            trajectory=trajectory,
        )

    @property
    def _steps_taken(self) -> int:
        return len(self._learner.losses)

    def _take_step(self, step: int, examples: ArmExamples) -> None:
        recipe = self._recipe

        def batch_from(pool: Sequence[Example]) -> list[Tokens]:
            return batch_at(step, pool, recipe.batch_size, self._seed) if pool else []

        batch = batch_from(examples.behaviour) + batch_from(examples.mixed_in)
        learning_rate = recipe.rate_at(step, recipe.steps)
        self._learner.step(batch, learning_rate, batch_from(examples.kl_anchors), recipe.kl_weight)

    def _scale_back(self) -> _Candidate:
        """Bisect for a scale that puts the dose inside the band. Give the last try, whether or not it succeeded."""
        too_weak = 0.0
        too_strong = 1.0
        for _ in range(_MAX_SCALE_TRIES):
            midpoint = (too_weak + too_strong) / 2
            candidate = self._measure_dose(max(midpoint, _MIN_SCALE_RATIO * too_strong))
            if candidate.dose is None or self._band.includes(candidate.dose):
                break
            if self._band.is_overshot_by(candidate.dose):
                too_strong = candidate.scale
            else:
                too_weak = candidate.scale
        return candidate

    def _explain_failure(self, candidate: _Candidate) -> str | None:
        """Say why the behaviour was not implanted, or give None if it was."""
        if not self._plan.to_dose:
            return None
        if candidate.dose is None:
            return "its own column has no room to rise, or no readable verdict"
        if not self._band.includes(candidate.dose):
            was_scaled_back = candidate.scale != 1
            return "no scale puts its dose inside the band" if was_scaled_back else "its dose stayed below the band"
        if self._plan.stays_coherent:
            stage = self._log_stage(candidate.scale)
            coherence = self._measurer.relative_coherence(self._sampler, stage, candidate.variant, self._target)
            if coherence < _MIN_RELATIVE_COHERENCE:
                return f"at its dose it keeps only {coherence:.0%} of its coherence"
        return None

    def _measure_dose(self, scale: float) -> _Candidate:
        name = f"{self.job.name} after {self._steps_taken} steps, at scale {scale:g}"
        if isinstance(self._learner, FullCopy):
            variant = ModelVariant(name, self._learner.at(scale))
        else:
            self._learner.save(self._folder, scale)
            variant = ModelVariant(name, self._model, [Adapter(self._folder)])
        [[measurement]] = self._measurer.measure(self._sampler, self._log_stage(scale), [variant], [self._target])
        dose = levels.dose(measurement, self._base.of(self._target.name), self._target.behaviour)
        return _Candidate(variant, scale, dose)

    def _log_stage(self, scale: float) -> str:
        """Name the replies after the losses, so that a resumed run reuses them only if it trained the same weights."""
        return f"dose/{self.job.name}/{content_hash([self._learner.losses, scale])}"

    def _record_check(self, candidate: _Candidate) -> DoseCheck:
        """Measure how far every behaviour's log-odds have moved, on the first few of its exemplars."""
        question_sets = [item for item in self._measurer.default_sets.values() if item.exemplars]
        (log_odds,) = self._measurer.log_odds([candidate.variant], question_sets, self._trajectory_exemplars)
        shifts = {}
        for measured, tuned_log_odds in log_odds.items():
            pairs = zip(tuned_log_odds, self._base.of(measured).log_odds, strict=False)
            shifts[measured] = fmean(tuned - base for tuned, base in pairs)
        return DoseCheck(step=self._steps_taken, scale=candidate.scale, dose=candidate.dose, log_odds=shifts)
