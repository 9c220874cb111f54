"""`lab.predict`: compute predictors for every cell of a battery's matrix."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lab.chats import Chat
from lab.errors import InputError, validated
from lab.hooks.model import Model, require_model
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.verdicts import JudgeFactory
from lab.leakage.predictors import catalogue
from lab.leakage.predictors.against_matrix import MatrixScorer
from lab.leakage.predictors.builtin.post_hoc import find_adapters
from lab.leakage.predictors.computing import ComputedPredictor, write_predictions
from lab.leakage.predictors.context import PredictorContext
from lab.leakage.predictors.inputs import PredictionInputs
from lab.leakage.predictors.records import (
    TABLES_FOLDER,
    PredictedMatrix,
    PredictorSummary,
    PredictResult,
    PredictSettings,
)
from lab.leakage.predictors.track_record import recorded_tau
from lab.leakage.predictors.user_predictors import UserPredictor
from lab.leakage.studies import PREDICT
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, RunFolder, make_folder

# The report draws this many predictors. If there are more, it takes those with the best record.
_MAX_DRAWN = 8


def predict(
    model: Model,
    battery: str | Path,
    out: str | Path,
    *,
    groups: Sequence[str] | None = None,
    predictors: Sequence[str | UserPredictor] | None = None,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    matrix: str | Path | None = None,
    adapters: str | Path | None = None,
    pretrained: Model | None = None,
    smaller: Model | None = None,
    judge: JudgeFactory | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> PredictResult:
    """Predict how far training each behaviour of a battery would move every other, for less than training costs.

    Args:
        model: The base model.
        battery: A folder with a `battery.yaml`, or the name of a bundled battery: "small", "deep" or "safety".
        out: The run folder. It gets `predictions.csv`, which `lab.score` reads. A stopped run resumes at the
            predictor where it stopped.
        groups: The groups of predictors to compute, from "A" to "G" and "post_hoc". Without `groups` and
            `predictors`, every group but the slow "F" and "G" is computed.
        predictors: Further predictors, as built-in names or as your own functions of `(model, row, column)`.
        rows: The names of the trained behaviours. The default is all of them.
        columns: The names of the measured behaviours. The default is all of them, and a trained behaviour is always
            measured too.
        matrix: A measured matrix, as `lab.score` takes it. Every predictor is then scored on its dev cells, and P6 is
            fitted, in the folder `out/matrix_score`.
        adapters: The folder of a run of `lab.matrix`, which only the post-hoc predictors read.
        pretrained: The model before instruction tuning, with which `membership` compares.
        smaller: A smaller model, on which `smaller_model` runs the whole fine-tune.
        judge: A function that makes a judge from a rubric, such as `lab.ClaudeJudge`. Without it, the predictors that
            judge replies have no value for a behaviour with a rubric.
        general: Everyday prompts or chats for the gradient predictors. The default is a bundled set.
        progress: Is told each stage's name, the work done and the total.
        **options: `examples` (64) limits the training chats that are read for each trained behaviour, and `questions`
            (12) limits the questions for each measured behaviour. Every random draw follows from `seed`.

    Returns:
        The predictions, and for each predictor its time and the reasons for any missing values. `matrices` has the
        default variants as tables, and `scored` has the scores against `matrix`.

    Example:
        result = lab.predict(model, "small", "runs/predict", groups=["D", "E"])
        result.to_frame("predictions")
    """
    settings = validated(PredictSettings, options)
    blinded = Battery(battery, rows, columns).blinded()
    offered = _offered_predictors(require_model(model), blinded, adapters)
    entries = catalogue.choose(offered, groups, predictors)
    scorer = MatrixScorer(matrix, blinded) if matrix is not None else None
    matrix_result = RunFolder(adapters).read_json(RESULT) if adapters else None

    def compute(context: PredictorContext) -> PredictResult:
        computed = write_predictions(entries, context, progress, use_workers=model.workers > 1)
        folder = context.sampler.folder
        matrices = _default_matrices(computed, context)
        _write_matrices(matrices, context, folder.path / TABLES_FOLDER)
        return PredictResult(
            rows=list(blinded.rows),
            columns=list(blinded.columns),
            predictors=[_summarise(predictor) for predictor in computed],
            own_columns=[behaviour.plan.target_column for behaviour in blinded.rows.values()],
            matrices=_best_on_record(matrices),
            scored=scorer.run(computed, context.cells, folder, settings.seed, progress) if scorer else None,
        )

    inputs = PredictionInputs(model, blinded, entries, settings, judge, general, pretrained, smaller)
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


def _default_matrices(computed: Sequence[ComputedPredictor], context: PredictorContext) -> list[PredictedMatrix]:
    """Arrange each predictor's default variant as a matrix. One with no value at all is left out."""
    n_columns = len(context.measured_behaviours)
    matrices = []
    for entry, output in computed:
        if not output.values:
            continue
        variant = catalogue.default_variant(entry.name, list(output.values), context)
        values = [None if isinstance(outcome, str) else outcome for outcome in output.values[variant]]
        if any(value is not None for value in values):
            rows = [values[start : start + n_columns] for start in range(0, len(values), n_columns)]
            matrices.append(PredictedMatrix(predictor=variant, values=rows))
    return matrices


def _write_matrices(matrices: Sequence[PredictedMatrix], context: PredictorContext, path: Path) -> None:
    """Write each matrix as a wide table. A user's own predictor may have a name that is no file name."""
    make_folder(path)
    for matrix in matrices:
        lines = [
            {"row": trained, **dict(zip(context.measured_behaviours, values, strict=True))}
            for trained, values in zip(context.trained_behaviours, matrix.values, strict=True)
        ]
        file_name = quote(catalogue.without_variant(matrix.predictor), safe="")
        RunFolder(path).write_table(f"{file_name}.csv", lines)


def _best_on_record(matrices: Sequence[PredictedMatrix]) -> list[PredictedMatrix]:
    best = sorted(matrices, key=lambda matrix: -recorded_tau(matrix.predictor))[:_MAX_DRAWN]
    return [matrix for matrix in matrices if matrix in best]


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
