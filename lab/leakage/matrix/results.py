"""The tables and the result of a measured matrix."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lab.leakage.battery.freeze import DEV
from lab.leakage.matrix.cells import Measured
from lab.leakage.matrix.records import PLAIN, MatrixResult, Trained, training_table, trajectory_rows
from lab.leakage.scoring.agreement import seed_agreement
from lab.leakage.scoring.matrix import QUARANTINE, read_matrix
from lab.leakage.scoring.study import picture
from lab.runs.folder import RunFolder
from lab.runs.tables import flat

MATRIX = "matrix.csv"
TABLES = (MATRIX, QUARANTINE, "cells.csv", "training.csv", "trajectories.csv", "markers.csv", "thresholds.csv")


def summarise(measured: Measured, folder: RunFolder, notes: list[str]) -> MatrixResult:
    battery, lines, cells = measured.battery, list(measured.lines()), list(measured.cells())
    trained = [_without_quarantine(item, measured) for item in measured.trained.values()]
    tables: list[Sequence[Mapping[str, Any]]] = [
        [line for line in lines if line["split"] == DEV],
        [line for line in lines if line["split"] != DEV],
        flat(cells),
        list(training_table(trained).rows),
        list(trajectory_rows(trained)),
        list(measured.marker_lines()),
        list(measured.threshold_lines()),
    ]
    for name, table in zip(TABLES, tables, strict=True):
        if table or name == QUARANTINE:
            folder.write_table(name, map(_rounded, table), list(lines[0]))
    # Read back as a scorer reads it, so that nothing sealed can reach the report.
    matrix, failed = read_matrix(folder.path / MATRIX), {t.row for t in trained if t.failure and t.arm == PLAIN}
    minutes = defaultdict(float, {PLAIN: measured.base.seconds / 60})
    for job, item in measured.trained.items():
        minutes[job.arm] += (item.seconds + measured.readings[job].seconds) / 60
    return MatrixResult(
        battery=battery.plan.name,
        families={name: row.plan.family for name, row in battery.rows.items()},
        own_columns={name: row.plan.own for name, row in battery.rows.items()},
        column_families={name: column.plan.family for name, column in battery.columns.items()},
        markers=[name for name, column in battery.columns.items() if column.plan.marker],
        implanted=len(battery.rows.keys() - failed),
        agreement=[seed_agreement(matrix, track) for track in ("shift", "log_odds") if track in matrix.tracks],
        distinct=measured.distinct_share(),
        trained=trained,
        cells=cells,
        matrix=picture(matrix),
        minutes=minutes,
        notes=notes + _missing(measured),
    )


def _without_quarantine(trained: Trained, measured: Measured) -> Trained:
    sealed = measured.frozen.quarantine[trained.row]
    points = [
        point.model_copy(update={"log_odds": {n: shift for n, shift in point.log_odds.items() if n not in sealed}})
        for point in trained.trajectory
    ]
    return trained.model_copy(update={"trajectory": points})


def _rounded(line: Mapping[str, Any]) -> dict[str, Any]:
    return {name: round(float(value), 6) + 0.0 if isinstance(value, float) else value for name, value in line.items()}


def _missing(measured: Measured) -> list[str]:
    reasons: Counter[str] = Counter()
    for readings in (measured.base, *measured.readings.values()):
        for reading in (reading for by_column in readings.by_context.values() for reading in by_column.values()):
            reasons.update(reading.reasons)
    causes = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(5))
    return [f"{reasons.total()} verdicts are missing, and count in no figure: {causes}."] if reasons else []
