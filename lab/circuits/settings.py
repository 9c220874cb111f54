"""The settings of `lab.patch`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lab.errors import InputError, validated
from lab.runs.settings import Flag, NoFlag, Settings

PatchSite = Literal[
    "embedding", "query", "key", "value", "head", "attention", "residual_mid", "neuron", "mlp", "residual"
]
"""The sites that can be patched, in the order in which a token meets them."""
HEAD_SITES = ("query", "key", "value", "head")
Receiver = tuple[int, int, Literal["query", "key", "value"]]
"""A layer, a head, and which of that head's inputs receives the change."""


class PatchSettings(Settings):
    """The settings of `lab.patch`."""

    site: Annotated[PatchSite, Flag(metavar="SITE")] = Field(
        default="head",
        description="Patch this site. The sites head, query, key and value are patched one head at a time. The sites "
        "residual, residual_mid, attention, mlp, neuron and embedding are patched one token at a time",
    )
    method: Literal["exact", "attribution"] = Field(
        default="exact", description="Run the model for each patch, or estimate all patches from one backward pass"
    )
    direction: Literal["denoise", "noise"] = Field(
        default="denoise",
        description="To denoise is to put clean activations into the corrupt run, and to noise is the reverse",
    )
    layers: Annotated[list[int] | None, Flag(default="all")] = Field(default=None, description="Patch these layers")
    to: Annotated[Literal["logits"] | list[Receiver] | None, Flag(metavar="logits|RECEIVERS")] = Field(
        default=None,
        description="Let a patch take only the direct path to the logits, or to heads' inputs such as "
        "9.6.query,8.6.value",
    )
    seed: Annotated[int, NoFlag] = 0


def read_settings(**values: Any) -> PatchSettings:
    """Check the settings, with clearer messages than pydantic's for the likeliest mistakes."""
    if values.get("site") == "pattern":
        raise InputError("a pattern is read only; patch the query or key site to change where a head attends")
    try:
        validated(PatchSettings, {"to": values.get("to")})
    except InputError:
        example = '[(9, 6, "query"), (8, 6, "value")]'
        raise InputError(f'to is "logits" or a list of receivers such as {example}, not {values["to"]!r}') from None
    settings = validated(PatchSettings, values)
    if settings.to is not None and settings.method != "exact":
        raise InputError("path patching is always exact, so it cannot go with the method attribution")
    return settings
