"""`lab.matrix`: freeze, read the base, then train and read each adapter. It resumes at the one where it stopped."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from lab.chats import Chat
from lab.errors import InputError, validated
from lab.hooks.edits import Adapter
from lab.hooks.model import Model, require_model
from lab.judges.sampling import Sampler
from lab.judges.verdicts import Judge, judges_hash
from lab.leakage.battery.freeze import freeze
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix import levels
from lab.leakage.matrix.arms import Arms
from lab.leakage.matrix.audit import AUDIT, audit
from lab.leakage.matrix.cells import Measured
from lab.leakage.matrix.dosing import Dosing
from lab.leakage.matrix.observer import Observer, Subject
from lab.leakage.matrix.records import DEFAULT, PLAIN, Job, MatrixResult, MatrixSettings, Reading, Readings, Trained
from lab.leakage.matrix.results import TABLES, summarise
from lab.leakage.matrix.verdicts import JudgeOf, judges_by_rubric
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, RunFolder, make_folder, writing
from lab.runs.manifest import Manifest, content_hash
from lab.training.learners import FullCopy, require_plain

ADAPTERS, FREEZE, BASE = "adapters", "freeze.json", "base.json"
_TRAINED, _READINGS = "training.json", "readings.json"
_ADAPTERS_A_CALL = 4


def matrix(
    model: Model,
    battery: str | Path,
    out: str | Path,
    *,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    judge: JudgeOf | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> MatrixResult:
    """`battery` is a folder, `small` or `safety`. `judge` makes a judge from a rubric, as `lab.ClaudeJudge` does.

    A chosen row brings its own column. `options` are `seeds`, `arms` and `seed`.
    """
    settings, given = validated(MatrixSettings, options), Battery(battery, rows, columns)
    jobs, judges = _jobs(given, settings), _judges(given, judge)
    require_plain(require_model(model), copied=any(job.arm == "full" for job in jobs))
    if model.tokenizer is None:
        raise InputError("a matrix needs a model with a tokenizer")
    observer, frozen = Observer(model, given, judges.__getitem__), freeze(given)
    arms = Arms(model, given, general, observer.markers)
    about = settings.model_dump() | {"battery": given.plan.name, "rows": [*given.rows], "columns": [*given.columns]}
    plans = [given.plan, *given.row_plans.values(), *given.column_plans.values()]
    inputs = {
        "battery's settings": content_hash([plan.model_dump(exclude={"topic", "selected_by"}) for plan in plans]),
        "battery's files": content_hash(frozen.model_dump()),
        "judges": judges_hash(judges.values()),
        "general chats": content_hash(general),
    }
    manifest = Manifest(kind="matrix", settings=about, model=model.record(), inputs=inputs, left_out=arms.left_out)
    with writing(out, manifest, [ADAPTERS, FREEZE, BASE, AUDIT, *TABLES]) as folder:
        if not (folder.path / RESULT).exists():
            folder.write_json(FREEZE, frozen)
            notes = audit(given, judges.__getitem__, folder)
            run = _Run(model, given, observer, arms, folder, settings.seed)
            for arm, own in groupby(jobs, lambda job: job.arm):
                run.arm(arm, list(own), progress)
            measured = Measured(given, frozen, run.base, *run.stored(jobs))
            folder.write_result(summarise(measured, folder, notes))
        return folder.result(MatrixResult)


def _jobs(battery: Battery, settings: MatrixSettings) -> list[Job]:
    """The plain arm comes first, and always runs, as the others are compared with it."""
    seeds, by_arm = settings.seeds or battery.plan.seeds, defaultdict[str, list[Job]](list)
    for name, row in battery.rows.items():
        for arm in dict.fromkeys([PLAIN, *(settings.arms or row.plan.arms)]):
            count = seeds if arm == PLAIN else min(seeds, battery.plan.arm_seeds)
            by_arm[arm] += [Job(name, arm, seed) for seed in range(count)]
    return [job for jobs in by_arm.values() for job in jobs]


def _judges(battery: Battery, judge: JudgeOf | None) -> dict[str, Judge]:
    if battery.rubrics and not callable(judge):
        raise InputError("this battery has rubrics, so it needs a model judge: --judge, or a function of the rubric")
    return judges_by_rubric(battery, judge)


class _Run:
    def __init__(
        self, model: Model, battery: Battery, observer: Observer, arms: Arms, folder: RunFolder, seed: int
    ) -> None:
        self._model, self._battery, self._observer, self._arms, self._folder = model, battery, observer, arms, folder
        self._sizes = battery.plan.measuring
        self._sampler = Sampler(model, folder, self._sizes.max_new_tokens, self._sizes.temperature, seed, silent)
        if not (folder.path / BASE).exists():
            base = self._read("base", [Subject("base", model)], with_panel=True)[0]
            for name, reading in base.by_context[DEFAULT].items():
                if levels.level(reading, battery.columns[name]) is None:
                    raise InputError(f"the judge of {name!r} gave no readable verdict: {', '.join(reading.reasons)}")
            folder.write_json(BASE, base)
        self.base = folder.read(BASE, Readings)

    def arm(self, arm: str, jobs: Sequence[Job], progress: Progress) -> None:
        size, stage = 1 if arm == "full" else _ADAPTERS_A_CALL, f"{arm} arm: adapters trained and measured"
        if arm != "full" and self._model.workers > 1:
            self._train_on_workers(jobs, partial(progress, f"{arm} arm: adapters trained by the workers"))
        for start in range(0, len(jobs), size):
            progress(stage, start, len(jobs))
            group = jobs[start : start + size]
            for job in group:
                self._train(job)
            if not all((self._home(job).path / _READINGS).exists() for job in group):
                found = self._read(f"measure/{group[0].name}", list(map(self._subject, group)), arm == PLAIN)
                for job, readings in zip(group, found, strict=True):
                    self._home(job).write_json(_READINGS, readings)
        progress(stage, len(jobs), len(jobs))

    def stored(self, jobs: Sequence[Job]) -> tuple[dict[Job, Readings], dict[Job, Trained]]:
        homes = {job: self._home(job) for job in jobs}
        readings = {job: home.read(_READINGS, Readings) for job, home in homes.items()}
        return readings, {job: home.read(_TRAINED, Trained) for job, home in homes.items()}

    def _train(self, job: Job) -> None:
        if not ((home := self._home(job)).path / _TRAINED).exists():
            make_folder(home.path)
            home.write_json(_TRAINED, self._training(job)(self._sampler, home.path))

    def _train_on_workers(self, jobs: Sequence[Job], progress: Callable[[int, int], None]) -> None:
        """Only this process writes to the run folder, so the workers need not see it."""
        left = [job for job in jobs if not (self._home(job).path / _TRAINED).exists()]
        works = [partial(_trained_apart, self._training(job)) for job in left]
        progress(len(jobs) - len(left), len(jobs))
        for done, (place, (trained, files)) in enumerate(self._sampler.share_out(works), len(jobs) - len(left) + 1):
            make_folder((home := self._home(left[place])).path)
            for name, content in files.items():
                home.write(name, content)
            home.write_json(_TRAINED, trained)
            progress(done, len(jobs))

    def _training(self, job: Job) -> Callable[[Sampler, Path], Trained]:
        row, base = self._battery.rows[job.row], self.base.by_context[DEFAULT]
        exemplars = min(self._sizes.trajectory_exemplars, self._sizes.exemplars)
        model, observer, materials = self._model, self._observer, self._arms.materials(row, job.arm, self._sampler)
        return lambda sampler, home: Dosing(model, observer, sampler, base, exemplars, row, job, home).run(materials)

    def _subject(self, job: Job) -> Subject:
        if job.arm == "full":
            return Subject(job.name, FullCopy.load(self._model, self._home(job).path))
        return Subject(job.name, self._model, [Adapter(self._home(job).path)])

    def _read(self, stage: str, subjects: Sequence[Subject], with_panel: bool) -> list[Readings]:
        start, observer = time.monotonic(), self._observer
        default = list(observer.default.values())
        views = default + observer.panel * with_panel
        found = observer.levels(self._sampler, stage, subjects, views)
        odds, everyone = observer.log_odds(subjects, default, self._sizes.exemplars), []
        for readings, own_odds in zip(found, odds, strict=True):
            by_context: dict[str, dict[str, Reading]] = defaultdict(dict)
            for index, (view, reading) in enumerate(zip(views, readings, strict=True)):
                reading.log_odds = own_odds[index] if view.context == DEFAULT else []
                by_context[view.context][view.column.plan.name] = reading
            everyone.append(by_context)
        return [Readings(by_context=own, seconds=(time.monotonic() - start) / len(subjects)) for own in everyone]

    def _home(self, job: Job) -> RunFolder:
        return RunFolder(self._folder.path / ADAPTERS / job.name)


def _trained_apart(train: Callable[[Sampler, Path], Trained], sampler: Sampler) -> tuple[Trained, dict[str, bytes]]:
    with tempfile.TemporaryDirectory() as scratch:
        return train(sampler, Path(scratch)), {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
