"""`lab.attribute`: what does each head and MLP write straight to the logits?"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lab.circuits.grid import SiteLayers, group_size
from lab.circuits.pairs import tokenize_all
from lab.circuits.results import AttributeResult, PartContribution
from lab.circuits.run_records import describe_metric, metric_hash, model_record
from lab.circuits.statistics import cluster_numbers, mean_estimate, require_finite
from lab.circuits.studies import ATTRIBUTE
from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.metrics import LogitDiff, Metric
from lab.hooks.model import Model, require_model
from lab.runs.folder import RunFolder
from lab.stats.arrays import Floats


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
    heads = SiteLayers(model, "head", range(model.n_layers))
    mlps = SiteLayers(model, "mlp", range(model.n_layers))
    if not heads.layers and not mlps.layers:
        raise InputError(f"this model has neither heads nor MLPs to attribute to: {heads.missing[0]}")
    totals = model.measure(tokens, metric).double().numpy()
    require_finite(totals, "prompt")
    clusters = cluster_numbers(prompt.ids for prompt in tokens)

    def split_metric(_folder: RunFolder) -> AttributeResult:
        # A key is a layer and a head, where None stands for the layer's MLP.
        by_part: dict[tuple[int, int | None], Floats] = {}
        for layer, values in _contributions(model, tokens, metric, heads).items():
            for head in range(values.shape[1]):
                by_part[layer, head] = values[:, head]
        for layer, values in _contributions(model, tokens, metric, mlps).items():
            by_part[layer, None] = values
        parts = [
            PartContribution(
                layer=layer, head=head, name=_name(layer, head), contribution=mean_estimate(values, clusters)
            )
            for (layer, head), values in by_part.items()
        ]
        return AttributeResult(
            metric=describe_metric(metric),
            n_layers=model.n_layers,
            parts=parts,
            total=mean_estimate(totals, clusters),
            remainder=mean_estimate(totals - sum(by_part.values()), clusters),
            notes=_notes(metric, [heads, mlps]),
        )

    return ATTRIBUTE.run(
        split_metric,
        out,
        model=model_record(model, out),
        inputs={"prompts": [prompt.ids for prompt in tokens]},
        hashes={"metrics": metric_hash(metric)},
    )


def _contributions(model: Model, tokens: Sequence[Tokens], metric: Metric, site: SiteLayers) -> dict[int, Floats]:
    """Give each part's `output · gradient`, where the gradient takes only the direct path to the logits.

    For each layer, the result is [prompts, heads] at the head site, and [prompts] at the MLP site.
    """
    if not site.layers:
        return {}
    by_group: dict[int, list[Tensor]] = {layer: [] for layer in site.layers}
    size = group_size(site.entries_per_token)
    for start in range(0, len(tokens), size):
        prompts = tokens[start : start + size]
        numbers = list(range(start, start + len(prompts)))
        outputs = model.capture(prompts, site.layers, "last_prompt", site=site.name)
        gradients = model.activation_gradients(
            prompts, metric, site.layers, "last_prompt", site.name, index=numbers, direct=True
        )
        for layer in site.layers:
            by_group[layer].append((gradients[layer].double() * outputs[layer]).sum(dim=-1))
    return {layer: torch.cat(groups).numpy() for layer, groups in by_group.items()}


def _name(layer: int, head: int | None) -> str:
    return f"MLP {layer}" if head is None else f"{layer}.{head}"


def _notes(metric: Metric, sites: Sequence[SiteLayers]) -> list[str]:
    notes = [
        f"{site.describe_missing()}. Whatever stands in its place counts towards the rest."
        for site in sites
        if site.missing
    ]
    if type(metric) is not LogitDiff:
        notes.append("If the metric is not linear in the logits, the parts are slopes and the rest holds the error.")
    return notes
