"""`lab diff`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import lab
from lab.cli.running import finish
from lab.diffing.traces.config import DiffSettings, read_config
from lab.diffing.traces.output_folder import DEFAULT_FOLDER
from lab.errors import InputError

OutputFolder = Annotated[
    Path | None,
    Option(metavar="DIR", help=f"Every file goes here. The default is the config's folder, or else {DEFAULT_FOLDER}."),
]


def diff(
    files: Annotated[
        list[Path],
        Argument(
            metavar="[CONFIG.toml] [BASE.jsonl CANDIDATE.jsonl]",
            help="Give a config, two traces, or both.",
            show_default=False,
        ),
    ],
    out: OutputFolder = None,
    weights: Annotated[
        Path | None, Option(metavar="DIR", help="Attach a run of lab weights on the candidate as evidence.")
    ] = None,
) -> None:
    """Compare two behaviour traces without a model, and exit with 1 if the gate fails."""
    configs = [file for file in files if file.suffix.lower() == ".toml"]
    traces = [file for file in files if file not in configs]
    if len(configs) > 1 or len(traces) not in (0, 2):
        raise InputError("give a CONFIG.toml, or two traces, or the config and two traces")
    config: Any = configs[0] if configs else {}
    baseline, candidate = traces or (None, None)
    configured_folder = read_config(config, "behavior_diff", DiffSettings).output
    if out is None and configured_folder is None:
        out = DEFAULT_FOLDER

    result = lab.diff(baseline, candidate, out, config=config, weights=weights)
    finish(Path(result.reproducibility.output_dir))
    if not result.passed:
        raise Exit(1)
