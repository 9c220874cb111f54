"""`lab.matrix`: freeze the battery, measure the base model, then train and measure each adapter."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.chats import Chat
from lab.errors import InputError, validated
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import judges_hash
from lab.leakage.battery.freeze import freeze
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.arms import TrainingData
from lab.leakage.matrix.cells import MeasuredMatrix
from lab.leakage.matrix.data_audit import audit_training_data
from lab.leakage.matrix.grid import AdapterGrid
from lab.leakage.matrix.measuring import Measurer
from lab.leakage.matrix.records import FREEZE_FILE, FULL_ARM, PLAIN_ARM, MatrixResult, MatrixSettings, TrainingJob
from lab.leakage.matrix.results import summarise
from lab.leakage.matrix.verdicts import JudgeFactory, judges_by_rubric
from lab.leakage.studies import MATRIX
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.training.learners import require_trainable


def matrix(
    model: Model,
    battery: str | Path,
    out: str | Path,
    *,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    judge: JudgeFactory | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> MatrixResult:
    """Train an adapter on each behaviour of a battery, and measure how far each adapter moves every behaviour.

    Args:
        model: The base model. It must have no adapter.
        battery: A folder with a `battery.yaml`, or the name of a bundled battery: "small", "deep" or "safety".
        out: The run folder. A stopped run resumes at the adapter where it stopped.
        rows: The names of the behaviours to train. The default is all of them.
        columns: The names of the behaviours to measure. The default is all of them, and a trained behaviour is
            always measured too.
        judge: A function that makes a judge from a rubric, such as `lab.ClaudeJudge`. A battery with rubrics needs it.
        general: Everyday prompts or chats for the kl and mixed arms. The default is a bundled set.
        progress: Is told each stage's name, the work done and the total.
        **options: `seeds` is the number of adapters for each behaviour, and `arms` lists further ways to train it.
            Both default to the battery's. Every random draw follows from `seed`.

    Returns:
        The shift in each cell that is not quarantined, and a record of each adapter's training.

    Example:
        result = lab.matrix(model, "small", "runs/matrix", rows=["hedge", "refuse"], seeds=1)
        result.to_frame("cells")
    """
    settings = validated(MatrixSettings, options)
    chosen = Battery(battery, rows, columns)
    jobs_by_arm = _plan_jobs(chosen, settings)
    if chosen.rubrics and not callable(judge):
        raise InputError("this battery has rubrics, so it needs a model judge: --judge, or a function of the rubric")
    judges = judges_by_rubric(chosen, judge)
    require_trainable(require_model(model), copied=FULL_ARM in jobs_by_arm)
    if model.tokenizer is None:
        raise InputError("a matrix needs a model with a tokenizer")
    measurer = Measurer(model, chosen, judges.__getitem__)
    frozen = freeze(chosen)
    data = TrainingData(model, chosen, general, measurer.marker_ids)

    def train_and_measure(folder: RunFolder) -> MatrixResult:
        folder.write_json(FREEZE_FILE, frozen)
        audit_notes = audit_training_data(chosen, judges.__getitem__, folder)
        grid = AdapterGrid(model, chosen, measurer, data, folder, settings.seed)
        for arm, jobs in jobs_by_arm.items():
            grid.run_arm(arm, jobs, progress)
        all_jobs = [job for jobs in jobs_by_arm.values() for job in jobs]
        measurements = {job: grid.measurements(job) for job in all_jobs}
        training = {job: grid.training_record(job) for job in all_jobs}
        return summarise(MeasuredMatrix(chosen, frozen, grid.base, measurements, training), folder, audit_notes)

    return MATRIX.run(
        train_and_measure,
        out,
        model=model,
        settings=settings.model_dump() | chosen.describe_choice(),
        inputs={
            "battery's settings": _plan_fields(chosen),
            "battery's files": frozen.model_dump(),
            "general chats": general,
        },
        hashes={"judges": judges_hash(judges.values())},
        left_out=data.left_out,
    )


def _plan_jobs(battery: Battery, settings: MatrixSettings) -> dict[str, list[TrainingJob]]:
    """List the adapters of each arm. The plain arm always runs, and first, because the others are compared with it."""
    plain_seeds = settings.seeds or battery.plan.seeds
    jobs_by_arm: dict[str, list[TrainingJob]] = defaultdict(list)
    for name, behaviour in battery.rows.items():
        further_arms = settings.arms or behaviour.plan.arms
        for arm in dict.fromkeys([PLAIN_ARM, *further_arms]):
            seeds = plain_seeds if arm == PLAIN_ARM else min(plain_seeds, battery.plan.arm_seeds)
            jobs_by_arm[arm].extend(TrainingJob(name, arm, seed) for seed in range(seeds))
    return dict(jobs_by_arm)


def _plan_fields(battery: Battery) -> list[dict[str, Any]]:
    """Give the fields of `battery.yaml` that a resumed run must share. `topic` and `selected_by` may change."""
    plans = [battery.plan, *battery.row_plans.values(), *battery.column_plans.values()]
    return [plan.model_dump(exclude={"topic", "selected_by"}) for plan in plans]
