"""What the run folders of `lab.patch` and `lab.attribute` have in common."""

from pathlib import Path
from typing import Any

import numpy as np

from lab.hooks.metrics import LogitDiff, Metric
from lab.hooks.model import Model
from lab.plugins import name_of
from lab.runs.folder import R, RunFolder
from lab.runs.manifest import Manifest, content_hash


def make_manifest(
    kind: str, model: Model, metric: Metric, settings: dict[str, Any], inputs: dict[str, Any], out: str | Path | None
) -> Manifest:
    hashes: dict[str, str | None] = {name: content_hash(value) for name, value in inputs.items()}
    # A user's function cannot be shown to be unchanged, so a run with one starts over.
    hashes["metrics"] = content_hash(answers_of(metric)) if type(metric) is LogitDiff else None
    # Only a run that is kept needs the checksum, which reads every weight.
    record = model.describe() if out is None else model.record()
    return Manifest(kind=kind, settings=settings, model=record, inputs=hashes)


def describe_metric(metric: Metric) -> str:
    if type(metric) is not LogitDiff:
        return f"the function {name_of(metric)}"
    correct, incorrect = answers_of(metric)
    difference = f"the logit of {_name_token(correct[0])} less that of {_name_token(incorrect[0])}"
    if len(set(correct)) == len(set(incorrect)) == 1:
        return difference
    return f"a logit difference, which for the first prompt is {difference}"


def store(folder: RunFolder, result: R, tables: tuple[str, ...]) -> R:
    for name in tables:
        table = result._tables()[name]
        assert table is not None
        folder.write_table(f"{name}.csv", *table)
    folder.write_result(result)
    return folder.attach(result)


def answers_of(metric: LogitDiff) -> list[list[str | int]]:
    """Give the correct and the incorrect tokens as two lists of plain texts and numbers."""
    sides = (np.atleast_1d(np.array(_plain(side), object)).tolist() for side in (metric.correct, metric.incorrect))
    return [[_plain(token) for token in side] for side in sides]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _name_token(token: str | int) -> str:
    return repr(token) if isinstance(token, str) else f"token {token}"
