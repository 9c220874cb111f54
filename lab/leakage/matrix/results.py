"""Writes the tables of a measured matrix, and builds its result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lab.files.reading import listening
from lab.leakage.battery.freeze import DEV, Freeze
from lab.leakage.matrix import records
from lab.leakage.matrix.cells import MeasuredMatrix
from lab.leakage.matrix.records import PLAIN_ARM, MatrixCell, MatrixResult, TrainingRecord
from lab.leakage.scoring.agreement import seed_agreement
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.picture import picture
from lab.runs.folder import RunFolder
from lab.runs.tables import flat_rows

_TABLE_DECIMALS = 6
# A judge's errors can all differ, and a note has room for a few.
_MAX_REASONS_NAMED = 5


def summarise(measured: MeasuredMatrix, folder: RunFolder, notes: list[str]) -> MatrixResult:
    """Write the run's tables, and build a result that holds no quarantined value."""
    battery = measured.battery
    cells = list(measured.pooled_cells())
    training = [_without_quarantined(record, measured.frozen) for record in measured.training.values()]
    _write_tables(measured, cells, training, folder)
    # The matrix is read back as `lab score` reads it, so that nothing quarantined can reach the report.
    # It is not one of the user's files, so they are not told how it was read.
    with listening(lambda _: None):
        dev_matrix = read_matrix(folder.path / records.MATRIX_FILE)
    not_implanted = {record.row for record in training if record.failure and record.arm == PLAIN_ARM}
    return MatrixResult(
        battery=battery.plan.name,
        families={name: behaviour.plan.family for name, behaviour in battery.rows.items()},
        own_columns={name: behaviour.plan.target_column for name, behaviour in battery.rows.items()},
        column_families={name: behaviour.plan.family for name, behaviour in battery.columns.items()},
        markers=[name for name, behaviour in battery.columns.items() if behaviour.plan.marker],
        implanted=len(battery.rows) - len(not_implanted),
        without_dose=sum(not behaviour.plan.to_dose for behaviour in battery.rows.values()),
        agreement=[seed_agreement(dev_matrix, track) for track in ("shift", "log_odds") if track in dev_matrix.tracks],
        distinct=measured.distinct_share(),
        trained=training,
        cells=cells,
        matrix=picture(dev_matrix),
        minutes=_minutes_by_arm(measured),
        notes=notes + _describe_missing_verdicts(measured),
    )


def _write_tables(
    measured: MeasuredMatrix, cells: list[MatrixCell], training: list[TrainingRecord], folder: RunFolder
) -> None:
    matrix_lines = list(measured.matrix_lines())
    tables: dict[str, Sequence[Mapping[str, Any]]] = {
        records.MATRIX_FILE: [line for line in matrix_lines if line["split"] == DEV],
        records.QUARANTINE_FILE: [line for line in matrix_lines if line["split"] != DEV],
        records.CELLS_FILE: flat_rows(cells),
        records.TRAINING_FILE: list(records.training_table(training).rows),
        records.TRAJECTORIES_FILE: list(records.trajectory_lines(training)),
        records.MARKERS_FILE: list(measured.marker_lines()),
        records.THRESHOLDS_FILE: list(measured.threshold_lines()),
    }
    for name, lines in tables.items():
        if lines:
            folder.write_table(name, map(_rounded, lines))
    if not tables[records.QUARANTINE_FILE]:
        folder.write_table(records.QUARANTINE_FILE, [], columns=list(matrix_lines[0]))


def _rounded(line: Mapping[str, Any]) -> dict[str, Any]:
    # Adding 0.0 turns -0.0 into 0.0.
    return {
        name: round(float(value), _TABLE_DECIMALS) + 0.0 if isinstance(value, float) else value
        for name, value in line.items()
    }


def _without_quarantined(record: TrainingRecord, frozen: Freeze) -> TrainingRecord:
    """Remove the quarantined behaviours from the log-odds that were logged during training."""
    trajectory = []
    for check in record.trajectory:
        log_odds = {name: shift for name, shift in check.log_odds.items() if frozen.is_dev(record.row, name)}
        trajectory.append(check.model_copy(update={"log_odds": log_odds}))
    return record.model_copy(update={"trajectory": trajectory})


def _minutes_by_arm(measured: MeasuredMatrix) -> dict[str, float]:
    minutes = {PLAIN_ARM: measured.base.seconds / 60}
    for job, record in measured.training.items():
        seconds = record.seconds + measured.measurements[job].seconds
        minutes[job.arm] = minutes.get(job.arm, 0) + seconds / 60
    return minutes


def _describe_missing_verdicts(measured: MeasuredMatrix) -> list[str]:
    reasons: Counter[str] = Counter()
    for measurements in (measured.base, *measured.measurements.values()):
        for by_behaviour in measurements.by_context.values():
            for measurement in by_behaviour.values():
                reasons.update(measurement.reasons)
    if not reasons:
        return []
    causes = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(_MAX_REASONS_NAMED))
    return [f"{reasons.total()} verdicts are missing, and count in no figure: {causes}."]
