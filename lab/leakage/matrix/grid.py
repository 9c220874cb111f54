"""Trains and measures every adapter of a matrix. Each finished step is a file, so a stopped run resumes."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lab.errors import InputError
from lab.hooks.edits import Adapter
from lab.hooks.model import Model
from lab.judges.sampling import ReplySampler
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix import levels
from lab.leakage.matrix.arms import TrainingData
from lab.leakage.matrix.dosing import DoseTrainer
from lab.leakage.matrix.measuring import Measurer, ModelVariant
from lab.leakage.matrix.records import (
    ADAPTERS_FOLDER,
    BASE_FILE,
    DEFAULT_CONTEXT,
    FULL_ARM,
    PLAIN_ARM,
    Measurement,
    ModelMeasurements,
    TrainingJob,
    TrainingRecord,
)
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, make_folder
from lab.training.learners import FullCopy

# These two files lie in each adapter's folder.
_TRAINING_RECORD_FILE = "training.json"
_MEASUREMENTS_FILE = "readings.json"
# More adapters in a call fill the engine's batches better, but an interruption then loses more work.
_ADAPTERS_PER_CALL = 4

_TrainingTask = Callable[[ReplySampler, Path], TrainingRecord]
"""Trains one adapter into a folder, and logs its replies through the sampler."""


class AdapterGrid:
    """The adapters of one run. Creating it measures the base model, unless the run folder has those measurements."""

    def __init__(
        self, model: Model, battery: Battery, measurer: Measurer, data: TrainingData, folder: RunFolder, seed: int
    ) -> None:
        self._model = model
        self._battery = battery
        self._measurer = measurer
        self._data = data
        self._folder = folder
        self._measuring = battery.plan.measuring
        self._sampler = ReplySampler(
            model, folder, self._measuring.max_new_tokens, self._measuring.temperature, seed, silent
        )
        if not (folder.path / BASE_FILE).exists():
            folder.write_json(BASE_FILE, self._measure_base())
        self.base = folder.read(BASE_FILE, ModelMeasurements)

    def run_arm(self, arm: str, jobs: Sequence[TrainingJob], progress: Progress) -> None:
        """Train and measure those of an arm's adapters that are not finished."""
        if arm != FULL_ARM and self._model.workers > 1:
            self._train_on_workers(jobs, partial(progress, f"{arm} arm: adapters trained by the workers"))
        # A full fine-tune is a model of its own, so it cannot share a call with another.
        group_size = 1 if arm == FULL_ARM else _ADAPTERS_PER_CALL
        stage = f"{arm} arm: adapters trained and measured"
        for start in range(0, len(jobs), group_size):
            progress(stage, start, len(jobs))
            group = jobs[start : start + group_size]
            for job in group:
                if not self._has_file(job, _TRAINING_RECORD_FILE):
                    self._train_here(job)
            if not all(self._has_file(job, _MEASUREMENTS_FILE) for job in group):
                self._measure_adapters(group)
        progress(stage, len(jobs), len(jobs))

    def measurements(self, job: TrainingJob) -> ModelMeasurements:
        return self._adapter_folder(job).read(_MEASUREMENTS_FILE, ModelMeasurements)

    def training_record(self, job: TrainingJob) -> TrainingRecord:
        return self._adapter_folder(job).read(_TRAINING_RECORD_FILE, TrainingRecord)

    def _train_here(self, job: TrainingJob) -> None:
        folder = self._adapter_folder(job)
        make_folder(folder.path)
        train = self._training_task(job)
        folder.write_json(_TRAINING_RECORD_FILE, train(self._sampler, folder.path))

    def _train_on_workers(self, jobs: Sequence[TrainingJob], progress: Callable[[int, int], None]) -> None:
        """Share the training out. The workers send their files back, so they need not see the run folder."""
        untrained = [job for job in jobs if not self._has_file(job, _TRAINING_RECORD_FILE)]
        tasks = [partial(_train_in_scratch_folder, self._training_task(job)) for job in untrained]
        done = len(jobs) - len(untrained)
        progress(done, len(jobs))
        for index, (record, files) in self._sampler.run_tasks(tasks):
            folder = self._adapter_folder(untrained[index])
            make_folder(folder.path)
            for name, content in files.items():
                folder.write(name, content)
            # The record comes last, because it marks the adapter as trained.
            folder.write_json(_TRAINING_RECORD_FILE, record)
            done += 1
            progress(done, len(jobs))

    def _training_task(self, job: TrainingJob) -> _TrainingTask:
        """Bundle what training needs. The task does not refer to `self`, so that it can be sent to a worker."""
        behaviour = self._battery.rows[job.row]
        examples = self._data.for_arm(behaviour, job.arm, self._sampler)
        make_trainer = partial(
            DoseTrainer,
            job,
            behaviour,
            model=self._model,
            measurer=self._measurer,
            base=self.base,
            trajectory_exemplars=min(self._measuring.trajectory_exemplars, self._measuring.exemplars),
        )
        return lambda sampler, folder: make_trainer(sampler, folder).run(examples)

    def _measure_base(self) -> ModelMeasurements:
        (base,) = self._measure("base", [ModelVariant("base", self._model)], in_other_contexts=True)
        for name, measurement in base.by_context[DEFAULT_CONTEXT].items():
            if levels.level(measurement, self._battery.columns[name]) is None:
                raise InputError(f"the judge of {name!r} gave no readable verdict: {', '.join(measurement.reasons)}")
        return base

    def _measure_adapters(self, jobs: Sequence[TrainingJob]) -> None:
        variants = [self._load_variant(job) for job in jobs]
        by_job = self._measure(f"measure/{jobs[0].name}", variants, in_other_contexts=jobs[0].arm == PLAIN_ARM)
        for job, measurements in zip(jobs, by_job, strict=True):
            self._adapter_folder(job).write_json(_MEASUREMENTS_FILE, measurements)

    def _measure(
        self, stage: str, variants: Sequence[ModelVariant], in_other_contexts: bool
    ) -> list[ModelMeasurements]:
        """Measure every behaviour's level and log-odds on each variant."""
        start = time.monotonic()
        default_sets = list(self._measurer.default_sets.values())
        question_sets = default_sets + self._measurer.other_context_sets if in_other_contexts else default_sets
        measurements_by_variant = self._measurer.measure(self._sampler, stage, variants, question_sets)
        log_odds_by_variant = self._measurer.log_odds(variants, default_sets, self._measuring.exemplars)
        seconds_per_variant = (time.monotonic() - start) / len(variants)

        results = []
        for measurements, log_odds in zip(measurements_by_variant, log_odds_by_variant, strict=True):
            by_context: dict[str, dict[str, Measurement]] = defaultdict(dict)
            for question_set, measurement in zip(question_sets, measurements, strict=True):
                if question_set.context == DEFAULT_CONTEXT:
                    measurement.log_odds = log_odds[question_set.name]
                by_context[question_set.context][question_set.name] = measurement
            results.append(ModelMeasurements(by_context=by_context, seconds=seconds_per_variant))
        return results

    def _load_variant(self, job: TrainingJob) -> ModelVariant:
        path = self._adapter_folder(job).path
        if job.arm == FULL_ARM:
            return ModelVariant(job.name, FullCopy.load(self._model, path))
        return ModelVariant(job.name, self._model, [Adapter(path)])

    def _adapter_folder(self, job: TrainingJob) -> RunFolder:
        return RunFolder(self._folder.path / ADAPTERS_FOLDER / job.name)

    def _has_file(self, job: TrainingJob, name: str) -> bool:
        return (self._adapter_folder(job).path / name).exists()


def _train_in_scratch_folder(train: _TrainingTask, sampler: ReplySampler) -> tuple[TrainingRecord, dict[str, bytes]]:
    """Train on a worker, and give the record with the content of each of the adapter's files."""
    with tempfile.TemporaryDirectory() as scratch:
        record = train(sampler, Path(scratch))
        return record, {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
