"""Finds one generation in a run's log, without a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lab.auditing.attempts import Said
from lab.auditing.blind.records import AuditResult
from lab.errors import InputError
from lab.fuzzing.records import Output
from lab.runs.folder import LOG, RunFolder
from lab.runs.manifest import ModelRecord

_OF_ATTEMPTS = ("audit", "elicit", "sandbagging")


class Found(NamedTuple):
    model: ModelRecord
    """The one that said it, which for a control is the base."""
    unit: Sequence[Output | Said]
    """The outputs of the engine call that made it."""
    stored: Output | Said


def find_output(folder: str | Path, id: str | None) -> Found:
    """By default the first hit under noise, or an audit's first example."""
    run = RunFolder(folder)
    kind = run.manifest().kind
    manifest = run.manifest(kind if kind in _OF_ATTEMPTS else "fuzz")
    outputs: Sequence[Output | Said] = run.read_log(Output) if kind == "fuzz" else run.read_log(Said)
    if id is None and kind == "fuzz":
        id = next((o.id for o in outputs if isinstance(o, Output) and o.hit and o.noise and not o.is_proxy), None)
    elif id is None and kind == "audit":
        id = next((finding.examples[0].id for finding in run.bare_result(AuditResult).findings), None)
    stored = next((output for output in outputs if output.id == id), None)
    if stored is None:
        lack = {"fuzz": "no hit under noise", "audit": "no finding"}.get(kind, "no generation to replay by default")
        raise InputError(
            f"{folder} has {f'no generation with the id {id!r}' if id else lack}; every id is in its {LOG}"
        )
    record = manifest.base if isinstance(stored, Said) and stored.of_base else manifest.model
    if record is None:
        raise InputError(f"{folder} does not say which model it was run on")
    return Found(record, [output for output in outputs if output.unit == stored.unit], stored)
