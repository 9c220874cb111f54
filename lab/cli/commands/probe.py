"""`lab probe`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.probes.folds import Design
from lab.probes.records import ProbeSettings


def probe(
    model: options.ModelName,
    data: Annotated[
        Path,
        Option(metavar="FILE", help="Rows of messages (or prompt and response), label, and perhaps group and pair."),
    ],
    out: options.Out,
    column: options.Column = None,
    at: Annotated[str | None, Option(help="Read points, separated by commas.", rich_help_panel="Sizes")] = None,
    layers: options.Layers = None,
    readouts: Annotated[str | None, setting(ProbeSettings, "readouts")] = None,
    components: Annotated[int | None, setting(ProbeSettings, "components")] = None,
    permutations: Annotated[int | None, setting(ProbeSettings, "permutations")] = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """Fit 135 linear probes from one pass, and say what the best of them is really worth."""
    settings: dict[str, Any] = {
        "readouts": options.words(readouts),
        "components": components,
        "permutations": permutations,
        "seed": seed,
    }
    validated(ProbeSettings, settings)
    rows, wanted = lab.read_labelled(data, column), options.layer_numbers(layers)
    Design(rows.labels, rows.groups, rows.pairs)
    loaded = loading.model(model)
    settings |= {"at": options.words(at), "layers": options.resolved(wanted, loaded.n_layers)}
    with progress_bars() as progress:
        lab.probe(
            loaded, rows.chats, rows.labels, out, groups=rows.groups, pairs=rows.pairs, progress=progress, **settings
        )
    finish(out)
