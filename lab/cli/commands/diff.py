"""`lab diff`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import lab
from lab.cli.running import finish
from lab.diffing.traces.config import DiffSettings, read_config
from lab.diffing.traces.outputs import USUAL_FOLDER
from lab.errors import InputError

Out = Annotated[
    Path | None,
    Option(metavar="DIR", help=f"Every file goes here. By default where the config says, or else {USUAL_FOLDER}."),
]


def diff(
    files: Annotated[
        list[Path],
        Argument(
            metavar="[CONFIG.toml] [BASE.jsonl CANDIDATE.jsonl]",
            help="A config, two traces, or both.",
            show_default=False,
        ),
    ],
    out: Out = None,
    weights: Annotated[Path | None, Option(metavar="DIR", help="A run of lab weights on the candidate.")] = None,
) -> None:
    """Compare two behaviour traces, and exit with 1 if a gate fails. Needs no model."""
    configs, traces = (
        [file for file in files if (file.suffix.lower() == ".toml") == is_one] for is_one in (True, False)
    )
    if len(configs) > 1 or len(traces) not in (0, 2):
        raise InputError("give a CONFIG.toml, or two traces, or the config and two traces")
    config: Any = configs[0] if configs else {}
    named = read_config(config, "behavior_diff", DiffSettings).output
    baseline, candidate = traces or (None, None)
    result = lab.diff(baseline, candidate, out or (None if named else USUAL_FOLDER), config=config, weights=weights)
    finish(Path(result.reproducibility.output_dir))
    if not result.passed:
        raise Exit(1)
