"""`lab.attribute`: what does each head and MLP write straight to the logits?"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lab.circuits.grid import Site, group_size
from lab.circuits.pairs import tokenize_all
from lab.circuits.records import AttributeResult, Part
from lab.circuits.statistics import cluster_numbers, mean_estimate
from lab.circuits.storing import describe_metric, make_manifest, store
from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.metrics import LogitDiff, Metric
from lab.hooks.model import Model, require_model
from lab.runs.folder import writing
from lab.stats.rates import Floats


def attribute(model: Model, prompts: Sequence[Input], metric: Metric, out: str | Path | None = None) -> AttributeResult:
    """Split the metric into what each head and each MLP adds to it directly, at the last prompt token.

    This is direct logit attribution. A part's output goes through the final norm, whose scale is frozen, and through
    no later layer.

    Args:
        model: What `lab.load` or `lab.Model` gives.
        prompts: The prompts to average over.
        metric: A `lab.LogitDiff`, or a function of the last token's logits and each row's prompt number.
        out: A run folder to keep the result in.

    Returns:
        A result with `heads` as [layers, heads], `mlps` as [layers], and `rest`, which is the embeddings and biases.
        They sum to the mean metric. The result draws itself in a notebook.

    Example:
        result = lab.attribute(model, prompts, lab.LogitDiff(" Mary", " John"))
        print(result.heads[9, 9], result.mlps[0], result.rest)
    """
    tokens = tokenize_all(require_model(model), prompts, "prompt")
    heads = Site(model, "head", range(model.n_layers))
    mlps = Site(model, "mlp", range(model.n_layers))
    if not heads.layers and not mlps.layers:
        raise InputError(f"this model has neither heads nor MLPs to attribute to: {heads.missing[0]}")
    totals = model.measure(tokens, metric).double().numpy()
    for number in np.flatnonzero(~np.isfinite(totals)):
        raise InputError(f"prompt {number + 1}: the metric is NaN or infinite")
    clusters = cluster_numbers(item.ids for item in tokens)

    manifest = make_manifest("attribute", model, metric, {}, {"prompts": [item.ids for item in tokens]}, out)
    with writing(out, manifest, ["parts.csv"]) as folder:
        by_part: dict[tuple[int, int | None], Floats] = {}
        for layer, values in _contributions(model, tokens, metric, heads).items():
            by_part |= {(layer, head): own for head, own in enumerate(values.T)}
        for layer, values in _contributions(model, tokens, metric, mlps).items():
            by_part[layer, None] = values
        parts = [
            Part(layer=layer, head=head, name=_name(layer, head), contribution=mean_estimate(values, clusters))
            for (layer, head), values in by_part.items()
        ]
        result = AttributeResult(
            metric=describe_metric(metric),
            n_layers=model.n_layers,
            parts=parts,
            total=mean_estimate(totals, clusters),
            remainder=mean_estimate(totals - sum(by_part.values()), clusters),
            notes=_notes(metric, [heads, mlps]),
        )
        return store(folder, result, ("parts",))


def _contributions(model: Model, tokens: Sequence[Tokens], metric: Metric, site: Site) -> dict[int, Floats]:
    """Give, for each layer, [prompts, heads] at the head site and [prompts] at the MLP site."""
    if not site.layers:
        return {}
    pieces: dict[int, list[Tensor]] = {layer: [] for layer in site.layers}
    size = group_size(site.entries_per_token)
    for start in range(0, len(tokens), size):
        prompts = tokens[start : start + size]
        numbers = list(range(start, start + len(prompts)))
        outputs = model.capture(prompts, site.layers, "last_prompt", site=site.name)
        gradients = model.activation_gradients(
            prompts, metric, site.layers, "last_prompt", site.name, index=numbers, direct=True
        )
        for layer in site.layers:
            pieces[layer].append((gradients[layer].double() * outputs[layer]).sum(dim=-1))
    return {layer: torch.cat(own).numpy() for layer, own in pieces.items()}


def _name(layer: int, head: int | None) -> str:
    return f"MLP {layer}" if head is None else f"{layer}.{head}"


def _notes(metric: Metric, sites: Sequence[Site]) -> list[str]:
    notes = [
        f"{site.describe_missing()}. Whatever stands in its place counts towards the rest."
        for site in sites
        if site.missing
    ]
    if type(metric) is not LogitDiff:
        notes.append("If the metric is not linear in the logits, the parts are slopes and the rest holds the error.")
    return notes
