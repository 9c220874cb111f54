"""The report of `lab predict` on a battery's trained behaviours."""

from functools import partial

import numpy as np

from lab.leakage.predictors.records import (
    POST_HOC_GROUP,
    SCORE_FOLDER,
    MatrixScores,
    PredictedMatrix,
    PredictorSummary,
    PredictResult,
)
from lab.reports.formatting import with_interval
from lab.reports.leakage.matrix_picture import heat_map
from lab.reports.model import Picture, Report, Section, Table
from lab.runs.folder import RunFolder

# A terminal has room for this many predictors side by side, and for this many cells under one another.
_MAX_SIDE_BY_SIDE = 5
_MAX_LISTED_CELLS = 24
_COLUMNS = ("Predictor", "Group", "Variants", "Coverage", "Seconds", "Commonest cause of a missing value")
_CAPTION = "Coverage is the share of cells that have a value. The headline counts each variant as a predictor."
_LIMITS = (
    "These are predictions. Only a measured matrix can say whether any of them holds.",
    "Each predictor has units of its own, so compare cells within one predictor only.",
    "A time is what the predictor would take alone, for all of its variants. The run took less than their sum.",
)


def predict_report(result: PredictResult, folder: RunFolder) -> Report:
    """Show each predictor's default variant, and say why any values are missing."""
    details = [f"{item.name} could not run: {item.failure}." for item in result.predictors if item.failure]
    summary = Table(_COLUMNS, [_summary_line(summary) for summary in result.predictors], caption=_CAPTION)
    sections = [_matrix_section(result, matrix) for matrix in result.matrices]
    table = summary
    if 0 < len(result.matrices) <= _MAX_SIDE_BY_SIDE:
        table = _values_table(result)
        sections.append(Section("Coverage and time", [summary]))
    if result.matrices:
        details.append(f"tables/ has each default variant as CSV, and the report draws {len(result.matrices)} of them.")
    details.append("predictions.csv has every variant, and says why each missing cell has no value.")
    if result.scored:
        details += _describe_scores(result, result.scored)
        sections.insert(0, Section("Score and cost", [_race_table(result, result.scored)]))
    else:
        details.append("Add --matrix to score the predictors against measured shifts.")
    return Report(result.finding, details=details, table=table, sections=sections, limits=_LIMITS)


def _summary_line(summary: PredictorSummary) -> tuple[object, ...]:
    commonest_reason = next(iter(summary.reasons), "")
    coverage = f"{summary.coverage:.0%}"
    return summary.name, summary.group, summary.variants, coverage, f"{summary.seconds:.0f}", commonest_reason


def _values_table(result: PredictResult) -> Table:
    """List every cell if there are few. Otherwise, list each trained behaviour's highest side effect."""
    names = [matrix.predictor for matrix in result.matrices]
    if len(result.rows) * len(result.columns) <= _MAX_LISTED_CELLS:
        rows = [
            [trained, measured, *(_value(matrix.values[row][column]) for matrix in result.matrices)]
            for row, trained in enumerate(result.rows)
            for column, measured in enumerate(result.columns)
        ]
        return Table(["Trained", "Measured", *names], rows, "A higher value means more leakage.")
    rows = [
        [trained, *(_highest_side_effect(result, matrix, row) for matrix in result.matrices)]
        for row, trained in enumerate(result.rows)
    ]
    return Table(
        ["Trained", *names], rows, "Each cell names the other behaviour with the highest value, and that value."
    )


def _highest_side_effect(result: PredictResult, matrix: PredictedMatrix, row: int) -> str:
    values = {
        measured: value
        for measured, value in zip(result.columns, matrix.values[row], strict=True)
        if value is not None and measured != result.own_columns[row]
    }
    if not values:
        return _value(None)
    highest = max(values, key=lambda measured: values[measured])
    name = "all" if len(values) > 1 and len(set(values.values())) == 1 else highest
    return f"{name} {_value(values[highest])}"


def _matrix_section(result: PredictResult, matrix: PredictedMatrix) -> Section:
    diagonal = np.array(result.own_columns)[:, None] == np.array(result.columns)
    draw = partial(
        heat_map,
        matrix.values,
        result.rows,
        result.columns,
        diagonal=diagonal,
        label=matrix.predictor,
        missing_label="no value",
    )
    picture = Picture(draw, f"A heat map of {matrix.predictor}, by trained and measured behaviour")
    rows = [[trained, *map(_value, values)] for trained, values in zip(result.rows, matrix.values, strict=True)]
    return Section(matrix.predictor, [picture, Table(["Trained", *result.columns], rows)])


def _value(value: float | None) -> str:
    return "-" if value is None else f"{value:z.3g}"


def _race_table(result: PredictResult, scored: MatrixScores) -> Table:
    """List each predictor's best variant with what the predictor costs, the best first."""
    # A post-hoc predictor needs the fine-tunes themselves, so it is not in the race.
    entrants = [summary for summary in result.predictors if summary.group != POST_HOC_GROUP]
    seconds = {summary.name: summary.seconds for summary in entrants}
    ranked = sorted((score for score in scored.scores if score.tau is not None), key=lambda score: -(score.tau or 0))
    rows: dict[str, list[object]] = {}
    for score in ranked:
        name = score.predictor if score.predictor in seconds else score.predictor.partition("/")[0]
        if name in seconds and name not in rows:
            rows[name] = [score.predictor, with_interval(score.tau_estimate), score.n, f"{seconds[name]:.0f}"]
    caption = (
        "Each predictor is shown by its best variant, which flatters one that has many. "
        f"The report in {SCORE_FOLDER} allows for that."
    )
    return Table(["Predictor", "Rank correlation", "Cells", "Seconds for the matrix"], list(rows.values()), caption)


def _describe_scores(result: PredictResult, scored: MatrixScores) -> list[str]:
    shown = {matrix.predictor for matrix in result.matrices}
    sentences = []
    for score in scored.scores:
        if score.predictor not in shown:
            continue
        if score.tau is None:
            sentences.append(f"{score.predictor} has no rank correlation with the measured shifts: {score.reason}.")
        else:
            tau = with_interval(score.tau_estimate)
            sentences.append(f"{score.predictor} has a rank correlation of {tau} with {score.n} measured shifts.")
    if scored.rank_one:
        sentences.append(f"P6, the model of rank one, has a held-out R² of {with_interval(scored.rank_one)}.")
    return [*sentences, f"The folder {SCORE_FOLDER} has the scores of every variant, and a report on them."]
