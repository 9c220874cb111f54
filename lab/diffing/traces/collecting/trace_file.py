"""Writes a trace's file through its work folder, so that a trace resumes and never replaces another.

The work folder of `base.jsonl` is `base.jsonl.run`. Its log holds finished rows and no raw replies, because a reply
may be redacted.
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lab.diffing.studies import TRACE_ROWS
from lab.diffing.traces.collecting.collector import RowCollector
from lab.diffing.traces.collecting.plan import TracePlan
from lab.diffing.traces.config import SuitePrompt
from lab.diffing.traces.records import TraceRowsResult
from lab.diffing.traces.rows import TraceRow
from lab.errors import InputError
from lab.progress import Progress, in_parts
from lab.runs.folder import MANIFEST, PREVIOUS, AnotherRunError, RunFolder, write_file
from lab.runs.log import Log, Logged


class _LoggedRow(Logged):
    row: TraceRow


def recorded_settings(plan: TracePlan) -> dict[str, Any]:
    """Give the settings that both the work folder and the trace's result record."""
    names = {"model_label", "max_tokens", "record_outputs", "collect_layers", "return_logprobs"}
    return plan.settings.model_dump(include=names)


def write_trace(file: Path, plan: TracePlan, collector: RowCollector, rows_per_call: int, progress: Progress) -> None:
    """Collect the rows that the work folder does not have yet, and write all rows to `file`."""
    work_folder = file.with_name(f"{file.name}.run")
    if file.exists() and not (work_folder / MANIFEST).exists():
        raise _another_trace(file, ["lab trace did not write it"])
    # The file may be replaced only if it equals a log, which shows that nobody edited it. A run that starts over moves
    # the old log to the folder PREVIOUS, and the file matches that log until the new run has finished.
    earlier_logs = [RunFolder(folder).read_log(_LoggedRow) for folder in (work_folder, work_folder / PREVIOUS)]

    def collect(prompts: Sequence[SuitePrompt], ids: list[str]) -> list[_LoggedRow]:
        rows = collector.collect(prompts)
        return [_LoggedRow(id=row_id, row=row) for row_id, row in zip(ids, rows, strict=True)]

    def compute(folder: RunFolder) -> TraceRowsResult:
        log = Log(folder, _LoggedRow)
        logged_rows = []
        parts = in_parts(plan.settings.prompts, rows_per_call, partial(progress, "prompts"))
        for number, prompts in enumerate(parts):
            logged_rows += log.unit(f"part{number}", len(prompts), partial(collect, prompts))

        if file.exists() and file.read_bytes() not in map(_as_jsonl, [logged_rows, *earlier_logs]):
            raise InputError(f"{file} has been edited since it was written. Move it, or choose another --label")
        write_file(file, _as_jsonl(logged_rows))
        return TraceRowsResult(trace=file.name)

    try:
        TRACE_ROWS.run(
            compute,
            work_folder,
            model=collector.model_record,
            settings=recorded_settings(plan) | collector.conditions | {"runtime": plan.collects_runtime_evidence},
            inputs={"prompts": [prompt.model_dump() for prompt in plan.settings.prompts]},
            hashes={"primitive's vectors": collector.primitive.hash, "judges": collector.judges_hash},
            reuse=False,  # The trace's file may have been deleted or edited.
        )
    except AnotherRunError as error:
        raise _another_trace(file, error.differences) from None


def _another_trace(file: Path, differences: Sequence[str]) -> InputError:
    return InputError(f"{file} is another trace: {'; '.join(differences)}. Choose another --label or --out")


def _as_jsonl(logged_rows: Sequence[_LoggedRow]) -> bytes:
    lines = [json.dumps(logged.row.model_dump(exclude_none=True)) + "\n" for logged in logged_rows]
    return "".join(lines).encode()
