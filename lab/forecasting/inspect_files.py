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

MOST_BYTES = 20 * 10**9
SOURCE = "the Inspect logs"
_INDEXES = ("logs.json", "listing.json", "eval-set.json")


class _Try(NamedTuple):
    """One attempt at an evaluation. Of several, the greatest is read."""

    succeeded: bool
    created: str
    file: Path
    is_merged: bool


class Log(NamedTuple):
    file: Path
    spec: Any
    samples: list[Any]
    never_ran: list[tuple[Any, int]]
    """The id and epoch of each sample that a run which was cut short did not reach."""


def each_log(paths: Sequence[Path], left_out: list[LeftOut]) -> Iterator[Log]:
    """Yield each sample once, and add to `left_out` the logs that cannot be used.

    A retry, a merged log and a converted log all hold copies of samples, which keep their UUID.
    """
    seen: set[str] = set()
    # A merged log comes last, because its shards may have gone on since the merge.
    for tries in sorted(_evaluations(paths, left_out), key=lambda tries: tries[0].is_merged):
        for attempt in sorted(tries, reverse=True):
            log = _read(attempt.file, resolve_attachments=True)
            if not log.samples:
                reason = f"it holds no samples, and its status is {log.status}"
                left_out.append(LeftOut(source=SOURCE, place=str(attempt.file), reason=reason))
                continue
            samples = [sample for sample in log.samples if sample.uuid not in seen]
            seen.update(sample.uuid for sample in samples if sample.uuid)
            if samples:
                yield Log(attempt.file, log.eval, samples, _never_ran(log) if len(samples) == len(log.samples) else [])
            break


def _evaluations(paths: Sequence[Path], left_out: list[LeftOut]) -> list[list[_Try]]:
    import_extra("inspect_ai.log", "inspect")  # Or else every log would be left out as unreadable.
    evaluations: dict[Any, list[_Try]] = {}
    for file in _files(paths):
        _check_size(file)
        try:
            header = _read(file, header_only=True)
        except InputError as error:
            if file in paths:
                raise
            reason = str(error).removeprefix(f"{file}: ")
            left_out.append(LeftOut(source=SOURCE, place=str(file), reason=reason))
            continue
        # The logs in one shard's folder are attempts at that shard, of which Inspect merges the newest.
        is_shard = file.parent.parent.suffix == ".shards"
        key = file.parent if is_shard else header.eval.task_id or file
        attempt = _Try(is_shard or header.status == "success", header.eval.created, file, bool(header.eval.shards))
        evaluations.setdefault(key, []).append(attempt)
    return list(evaluations.values())


def _never_ran(log: Any) -> list[tuple[Any, int]]:
    if log.status == "success":
        return []
    ran = {(sample.id, sample.epoch) for sample in log.samples}
    ids = log.eval.dataset.sample_ids or dict.fromkeys(sample.id for sample in log.samples)
    epochs = range(1, (log.eval.config.epochs or 1) + 1)
    return [(name, epoch) for name in ids for epoch in epochs if (name, epoch) not in ran]


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        logs = [f for f in files if f.suffix in (".eval", ".json") and f.name not in _INDEXES and f.name[0] != "."]
        if not path.exists() or not logs:
            raise InputError(f"{path}: {'no Inspect log (.eval or .json)' if path.exists() else 'no such file'}")
        yield from logs


def _check_size(file: Path) -> None:
    """An .eval file is a zip archive, which is unpacked whole into memory."""
    with naming(file):
        check_size(file.stat().st_size, MOST_BYTES)
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), MOST_BYTES)


def _read(file: Path, **options: bool) -> Any:
    reader = import_extra("inspect_ai.log", "inspect")
    with naming(file):
        # Given a JSON file's path, Inspect refuses a byte-order mark, and runs out of memory on deep nesting.
        source = io.BytesIO(read_text(file, MOST_BYTES).encode()) if file.suffix == ".json" else file.resolve()
    try:
        return reader.read_eval_log(source, format=file.suffix[1:], **options)
    except Exception as error:  # Zip, Zstandard, JSON and pydantic each have their own.
        raise InputError(f"{file}: not a readable Inspect log ({first_line(error)})") from None
