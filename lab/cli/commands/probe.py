"""`lab probe`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.probes.folds import FoldPlan
from lab.probes.records import ProbeSettings


def probe(
    model: options.ModelName,
    data: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="Each record has messages (or a prompt and a response) and a label. It may have a group and a pair.",
        ),
    ],
    out: options.Out,
    column: options.Column = None,
    at: Annotated[
        str | None,
        Option(
            metavar="A,B,...",
            help="Read the activations at these points. Default: last_prompt,mean_response,last_response.",
            rich_help_panel="Settings",
        ),
    ] = None,
    layers: options.Layers = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(ProbeSettings)],
    loading: Loading,
) -> None:
    """Test whether a linear probe can read a label from the activations."""
    # Bad settings and bad labels are refused before the model loads.
    validated(ProbeSettings, settings)
    examples = lab.read_labelled(data, column)
    requested_layers = options.layer_numbers(layers)
    FoldPlan(examples.labels, examples.groups, examples.pairs)

    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.probe(
            loaded,
            examples.chats,
            examples.labels,
            out,
            groups=examples.groups,
            pairs=examples.pairs,
            at=options.words(at),
            layers=options.resolved(requested_layers, loaded.n_layers),
            progress=progress,
            **settings,
        )
    finish(out)
