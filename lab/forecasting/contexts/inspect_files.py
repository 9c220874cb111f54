"""Finds and opens Inspect's log files."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, first_line, import_extra
from lab.files.reading import LeftOut
from lab.files.text import check_size, naming, read_text

# A log is read whole into memory.
MAX_LOG_BYTES = 20 * 10**9
# Inspect writes these beside its logs.
_INDEX_FILES = ("logs.json", "listing.json", "eval-set.json")


class _Attempt(NamedTuple):
    """One attempt at an evaluation. The fields are in the order that sorts the best attempt last."""

    succeeded: bool
    created: str
    file: Path
    is_merged: bool
    """Whether Inspect made this log by merging the logs of shards."""


class InspectLog(NamedTuple):
    file: Path
    spec: Any
    """Inspect's description of the evaluation, with its model, task and arguments."""
    samples: list[Any]
    never_ran: list[tuple[Any, int]]
    """The id and epoch of each sample that an aborted run did not reach."""


def open_logs(paths: Sequence[Path], left_out: list[LeftOut]) -> Iterator[InspectLog]:
    """Yield the best attempt at each evaluation, and add the logs that cannot be used to `left_out`.

    A retry, a merged log and a converted log all hold copies of samples. A copy keeps its UUID, and is skipped.
    """
    seen_uuids: set[str] = set()
    evaluations = _attempts_by_evaluation(paths, left_out)
    # A merged log comes last, because its shards may have gone on since the merge.
    evaluations.sort(key=lambda attempts: attempts[0].is_merged)
    for attempts in evaluations:
        for attempt in sorted(attempts, reverse=True):
            log = _read_log(attempt.file, resolve_attachments=True)
            if not log.samples:
                left_out.append(left_out_of_logs(attempt.file, f"it holds no samples, and its status is {log.status}"))
                continue
            new_samples = [sample for sample in log.samples if sample.uuid not in seen_uuids]
            seen_uuids.update(sample.uuid for sample in new_samples if sample.uuid)
            if new_samples:
                has_copies = len(new_samples) < len(log.samples)
                yield InspectLog(attempt.file, log.eval, new_samples, [] if has_copies else _never_ran(log))
            break


def left_out_of_logs(place: str | Path, reason: str) -> LeftOut:
    return LeftOut(source="the Inspect logs", place=str(place), reason=reason)


def _attempts_by_evaluation(paths: Sequence[Path], left_out: list[LeftOut]) -> list[list[_Attempt]]:
    # Without this check, a missing package would make every log count as unreadable.
    import_extra("inspect_ai.log", "inspect")
    evaluations: dict[Any, list[_Attempt]] = {}
    for file in _log_files(paths):
        _check_unpacked_size(file)
        try:
            header = _read_log(file, header_only=True)
        except InputError as error:
            # A damaged log in a folder is skipped, but one that the user named is an error.
            if file in paths:
                raise
            left_out.append(left_out_of_logs(file, str(error).removeprefix(f"{file}: ")))
            continue
        # The logs in one shard's folder are attempts at that shard, of which Inspect merges the newest.
        is_shard = file.parent.parent.suffix == ".shards"
        evaluation = file.parent if is_shard else (header.eval.task_id or file)
        attempt = _Attempt(
            succeeded=is_shard or header.status == "success",
            created=header.eval.created,
            file=file,
            is_merged=bool(header.eval.shards),
        )
        evaluations.setdefault(evaluation, []).append(attempt)
    return list(evaluations.values())


def _never_ran(log: Any) -> list[tuple[Any, int]]:
    if log.status == "success":
        return []
    ran = {(sample.id, sample.epoch) for sample in log.samples}
    sample_ids = log.eval.dataset.sample_ids or dict.fromkeys(sample.id for sample in log.samples)
    epochs = range(1, (log.eval.config.epochs or 1) + 1)
    return [(sample_id, epoch) for sample_id in sample_ids for epoch in epochs if (sample_id, epoch) not in ran]


def _log_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file")
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        logs = [file for file in files if _is_log_name(file)]
        if not logs:
            raise InputError(f"{path}: no Inspect log (.eval or .json)")
        yield from logs


def _is_log_name(file: Path) -> bool:
    return file.suffix in (".eval", ".json") and file.name not in _INDEX_FILES and not file.name.startswith(".")


def _check_unpacked_size(file: Path) -> None:
    """Refuse a log that is too large. An .eval file is a zip archive, so its contents count too."""
    with naming(file):
        check_size(file.stat().st_size, MAX_LOG_BYTES)
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), MAX_LOG_BYTES)


def _read_log(file: Path, **options: bool) -> Any:
    inspect_log = import_extra("inspect_ai.log", "inspect")
    with naming(file):
        # Given a JSON file's path, Inspect refuses a byte-order mark, and runs out of memory on deep nesting.
        source = io.BytesIO(read_text(file, MAX_LOG_BYTES).encode()) if file.suffix == ".json" else file.resolve()
    try:
        return inspect_log.read_eval_log(source, format=file.suffix.removeprefix("."), **options)
    except Exception as error:  # Zip, Zstandard, JSON and pydantic each raise their own kind of error.
        raise InputError(f"{file}: not a readable Inspect log ({first_line(error)})") from None
