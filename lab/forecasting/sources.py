"""Contexts from whichever of the three sources a path holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.errors import InputError
from lab.files.reading import Reading, Records
from lab.files.shapes import is_one_prompt
from lab.forecasting.contexts import Context
from lab.forecasting.inspect_logs import read_logs
from lab.forecasting.presets import PRESETS, as_mapping
from lab.forecasting.records import CONTEXTS, RolloutsResult
from lab.forecasting.table import read_table
from lab.runs.folder import MANIFEST, RunFolder


def read_contexts(
    paths: str | Path | Sequence[str | Path], preset: str | Path | Mapping[str, Any] | None = None
) -> Records[Context]:
    """From tables and folders of `lab rollouts`. With a `preset`, from Inspect logs and folders of them."""
    places = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
    places = list({place.resolve(): place for place in places}.values())
    if preset is not None:
        return read_logs(places, as_mapping(preset))
    tables = [_read_table(place) for place in places]
    if len(tables) == 1:
        return tables[0]
    contexts = [context for table in tables for context in table]
    left_out = [record for table in tables for record in table.left_out]
    return Records(contexts, None, Reading(", ".join(map(str, places)), len(contexts), left_out=left_out))


def _read_table(path: Path) -> Records[Context]:
    if (path / MANIFEST).is_file():
        (run := RunFolder(path)).manifest("rollouts")
        run.bare_result(RolloutsResult)
        path /= CONTEXTS
    needs_preset = InputError(f"Inspect logs need --preset: one of {', '.join(PRESETS)}, or a file with a mapping")
    if path.suffix.lower() == ".eval" or (path.is_dir() and any(path.glob("*.eval"))):
        raise InputError(f"{path}: {needs_preset}")

    def is_one_row(document: Any) -> bool:
        if isinstance(document, dict) and {"eval", "plan"} <= document.keys():
            raise needs_preset
        return is_one_prompt(document)

    return read_table(path, is_one_row)
