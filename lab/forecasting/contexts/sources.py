"""Reads contexts from a table, from a folder of `lab rollouts`, or from Inspect logs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.errors import InputError
from lab.files.reading import ReadSummary, Records
from lab.files.shapes import is_one_prompt
from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.inspect_logs import read_logs
from lab.forecasting.contexts.presets import PRESETS, read_mapping
from lab.forecasting.contexts.table import read_table
from lab.forecasting.results import CONTEXTS_FILE, RolloutsResult
from lab.runs.folder import MANIFEST, RunFolder

_NEEDS_PRESET = f"Inspect logs need --preset: one of {', '.join(PRESETS)}, or a file with a mapping"


def read_contexts(
    paths: str | Path | Sequence[str | Path], preset: str | Path | Mapping[str, Any] | None = None
) -> Records[Context]:
    """Read the contexts that a forecast is fitted on.

    Args:
        paths: One path or several. Each is a table or a folder that `lab rollouts` wrote. With a `preset`, each is an
            Inspect log or a folder of such logs.
        preset: Says where Inspect logs keep the outcome and the task. It is the name of a bundled preset, a YAML or
            JSON file, or a dict.

    Returns:
        A list of contexts. Each has `messages`, a `task`, and `k` risky outcomes among `n` continuations.

    Example:
        contexts = lab.read_contexts("logs/", preset="impossiblebench")
    """
    if isinstance(paths, str | Path):
        paths = [paths]
    expanded = [Path(path).expanduser() for path in paths]
    distinct_paths = list({path.resolve(): path for path in expanded}.values())
    if preset is not None:
        return read_logs(distinct_paths, read_mapping(preset))

    tables = [_read_table_or_run(path) for path in distinct_paths]
    if len(tables) == 1:
        return tables[0]
    contexts = [context for table in tables for context in table]
    left_out = [record for table in tables for record in table.left_out]
    source = ", ".join(map(str, distinct_paths))
    return Records(contexts, None, ReadSummary(source, len(contexts), left_out=left_out))


def _read_table_or_run(path: Path) -> Records[Context]:
    if (path / MANIFEST).is_file():
        # These two calls refuse a run of another kind, and one that has not finished.
        run = RunFolder(path)
        run.manifest("rollouts")
        run.bare_result(RolloutsResult)
        path /= CONTEXTS_FILE
    if path.suffix.lower() == ".eval" or (path.is_dir() and any(path.glob("*.eval"))):
        raise InputError(f"{path}: {_NEEDS_PRESET}")
    return read_table(path, _is_one_row)


def _is_one_row(document: Any) -> bool:
    """Say whether a whole JSON document is a single row, and refuse it if it is an Inspect log."""
    if isinstance(document, dict) and {"eval", "plan"} <= document.keys():
        raise InputError(_NEEDS_PRESET)
    return is_one_prompt(document)
