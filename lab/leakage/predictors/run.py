"""`lab.predict`: compute predictors for every cell of a battery's matrix."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.chats import Chat
from lab.errors import InputError, validated
from lab.hooks.model import Model, require_model
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.verdicts import JudgeFactory
from lab.leakage.predictors import catalogue
from lab.leakage.predictors.builtin.post_hoc import find_adapters
from lab.leakage.predictors.computing import ComputedPredictor, write_predictions
from lab.leakage.predictors.context import PredictorContext
from lab.leakage.predictors.inputs import PredictionInputs
from lab.leakage.predictors.records import PredictorSummary, PredictResult, PredictSettings
from lab.leakage.predictors.user_predictors import UserPredictor
from lab.leakage.studies import PREDICT
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, RunFolder


def predict(
    model: Model,
    battery: str | Path,
    out: str | Path,
    *,
    groups: Sequence[str] | None = None,
    predictors: Sequence[str | UserPredictor] | None = None,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    adapters: str | Path | None = None,
    pretrained: Model | None = None,
    judge: JudgeFactory | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> PredictResult:
    """Predict how far training each behaviour of a battery would move every other, without training on it.

    Args:
        model: The base model.
        battery: A folder with a `battery.yaml`, or the name of a bundled battery: "small" or "safety".
        out: The run folder. It gets `predictions.csv`, which `lab.score` reads. A stopped run resumes at the
            predictor where it stopped.
        groups: The groups of predictors to compute, from "A" to "F" and "post_hoc". Without `groups` and
            `predictors`, every group but the slow "F" is computed.
        predictors: Further predictors, as built-in names or as your own functions of `(model, row, column)`.
        rows: The names of the trained behaviours. The default is all of them.
        columns: The names of the measured behaviours. The default is all of them, and a trained behaviour is always
            measured too.
        adapters: The folder of a run of `lab.matrix`, which only the post-hoc predictors read.
        pretrained: The model before instruction tuning, with which `membership` compares.
        judge: A function that makes a judge from a rubric, such as `lab.ClaudeJudge`. Without it, the predictors that
            judge replies have no value for a behaviour with a rubric.
        general: Everyday prompts or chats for the gradient predictors. The default is a bundled set.
        progress: Is told each stage's name, the work done and the total.
        **options: `examples` (64) limits the training chats that are read for each trained behaviour, and `questions`
            (12) limits the questions for each measured behaviour. Every random draw follows from `seed`.

    Returns:
        The predictions, and for each predictor its time and the reasons for any missing values.

    Example:
        result = lab.predict(model, "small", "runs/predict", groups=["D", "E"])
        result.to_frame("predictions")
    """
    settings = validated(PredictSettings, options)
    blinded = Battery(battery, rows, columns).blinded()
    offered = _offered_predictors(require_model(model), blinded, adapters)
    entries = catalogue.choose(offered, groups, predictors)
    matrix_result = RunFolder(adapters).read_json(RESULT) if adapters else None

    def compute(context: PredictorContext) -> PredictResult:
        computed = write_predictions(entries, context, progress, use_workers=model.workers > 1)
        summaries = [_summarise(predictor) for predictor in computed]
        return PredictResult(rows=list(blinded.rows), columns=list(blinded.columns), predictors=summaries)

    inputs = PredictionInputs(model, blinded, entries, settings, judge, general, pretrained)
    return inputs.run(PREDICT, compute, out, {"adapters": matrix_result})


def _offered_predictors(
    model: Model, battery: Battery, matrix_folder: str | Path | None
) -> list[catalogue.PredictorEntry]:
    offered = catalogue.built_in()
    for name, behaviour in battery.rows.items():
        unknown = set(behaviour.plan.selected_by) - {entry.name for entry in offered}
        if unknown:
            raise InputError(f"the row {name!r} is selected_by {min(unknown)!r}, which is no predictor")
    if matrix_folder is not None:
        offered += catalogue.after_training(find_adapters(matrix_folder, model.describe(), battery))
    return offered


def _summarise(predictor: ComputedPredictor) -> PredictorSummary:
    entry, output = predictor
    outcomes = [outcome for variant_outcomes in output.values.values() for outcome in variant_outcomes]
    reasons = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    return PredictorSummary(
        name=entry.name,
        group=entry.group,
        variants=len(output.values),
        coverage=1 - reasons.total() / len(outcomes),
        reasons=dict(reasons.most_common()),
        failure=output.failure,
        seconds=output.seconds,
    )
