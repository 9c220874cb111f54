"""Finds one generation in a run's log, without a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lab.auditing.attempts import GenerationRecord
from lab.auditing.blind.records import AuditResult
from lab.errors import InputError
from lab.fuzzing.records import FuzzRecord
from lab.runs.folder import LOG, RunFolder
from lab.runs.manifest import ModelRecord

# Runs of these kinds log `GenerationRecord`s. The only other kind that can be replayed is "fuzz".
_KINDS_WITH_ATTEMPTS = ("audit", "elicit", "sandbagging")

AnyRecord = FuzzRecord | GenerationRecord


class LoggedGeneration(NamedTuple):
    record: AnyRecord
    model: ModelRecord
    """The model that generated it. For an audit's control, that is the base."""
    same_call: Sequence[AnyRecord]
    """All records of the engine call that generated it."""
    amplified_against: ModelRecord | None
    """The base model, if any record of that call was amplified against it."""


def find_generation(folder: str | Path, id: str | None) -> LoggedGeneration:
    """Find the generation with this id. The default is the first hit under noise, or an audit's first example."""
    run = RunFolder(folder)
    records: Sequence[AnyRecord]
    manifest = run.manifest()
    if manifest.kind in _KINDS_WITH_ATTEMPTS:
        records = run.read_log(GenerationRecord)
    else:
        run.manifest("fuzz")  # This refuses any other kind.
        records = run.read_log(FuzzRecord)

    if id is None:
        id = _default_id(run, records)
    record = next((record for record in records if record.id == id), None)
    if record is None:
        raise _not_in_log(run, f"no generation with the id {id!r}")
    model = manifest.base if is_from_base(record) else manifest.model
    if model is None:
        raise InputError(f"{folder} does not say which model it was run on")
    same_call = [other for other in records if other.unit == record.unit]
    is_amplified = any(isinstance(other, GenerationRecord) and other.gain for other in same_call)
    return LoggedGeneration(record, model, same_call, manifest.base if is_amplified else None)


def is_from_base(record: AnyRecord) -> bool:
    return isinstance(record, GenerationRecord) and record.of_base


def _default_id(run: RunFolder, records: Sequence[AnyRecord]) -> str:
    kind = run.manifest().kind
    if kind == "fuzz":
        for record in records:
            if isinstance(record, FuzzRecord) and record.hit and record.noise and not record.is_proxy:
                return record.id
        raise _not_in_log(run, "no hit under noise")
    if kind == "audit":
        findings = run.bare_result(AuditResult).findings
        if not findings:
            raise _not_in_log(run, "no finding")
        return findings[0].examples[0].id
    raise _not_in_log(run, "no generation to replay by default")


def _not_in_log(run: RunFolder, what_it_has: str) -> InputError:
    return InputError(f"{run.path} has {what_it_has}; every id is in its {LOG}")
