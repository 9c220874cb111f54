"""`lab.patch`: which activations carry the difference between two prompts?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors.numpy import load_file, save

from lab.circuits.exact import exact_changes
from lab.circuits.first_order import estimated_changes
from lab.circuits.grid import Cell, Grid, Site, in_groups
from lab.circuits.pairs import Pair, Spans, describe_unequal_pair, make_pairs, require_one_length, tokenize_all
from lab.circuits.paths import DirectPath
from lab.circuits.records import (
    HEAD_SITES,
    PairMetrics,
    PatchCell,
    PatchResult,
    PatchSettings,
    PatchSite,
    Receiver,
    read_settings,
)
from lab.circuits.statistics import EffectScale, cluster_numbers, mean_estimate, require_gap
from lab.circuits.storing import answers_of, describe_metric, make_manifest, store
from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.metrics import LogitDiff, Metric
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, writing
from lab.stats.rates import Floats

CHANGES = "changes.safetensors"
N_CHECKED = 10


def patch(
    model: Model,
    clean: Sequence[Input],
    corrupt: Sequence[Input],
    metric: Metric,
    site: PatchSite = "head",
    method: Literal["exact", "attribution"] = "exact",
    out: str | Path | None = None,
    *,
    direction: Literal["denoise", "noise"] = "denoise",
    to: Literal["logits"] | Sequence[Receiver] | None = None,
    spans: Spans | None = None,
    layers: Sequence[int] | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> PatchResult:
    """Patch each head, or each token of each layer, from one prompt of a pair into the run of the other.

    A cell's effect is `(patched - corrupt) / (clean - corrupt)` of the mean metric: 0 if the clean activation changes
    nothing in the corrupt run, and 1 if it restores the clean result.

    Args:
        model: What `lab.load` or `lab.Model` gives.
        clean: The prompts on which the model shows the behaviour.
        corrupt: For each clean prompt, a similar prompt on which it does not.
        metric: A `lab.LogitDiff`, or a function of the last token's logits and each row's pair number.
        site: "head", "query", "key" and "value" give layers by heads. Any other site gives layers by positions.
        method: "attribution" estimates all cells from one backward pass, and checks the ten largest exactly.
        out: A run folder to keep the result in.
        direction: "noise" puts corrupt activations into the clean run. The effect is then
            `(patched - clean) / (corrupt - clean)`.
        to: For path patching: "logits", or a list of `(layer, head, "query" | "key" | "value")`.
        spans: Named places to patch instead of token positions, such as `{"subject": "Mary", "last": -1}`. A place
            is a text, a token index or a range. A tuple holds the clean and the corrupt place, and a list has
            one entry for each pair.
        layers: The layers to patch. By default, all.
        seed: Seeds the intervals' bootstrap. The effects do not depend on it.
        progress: Is told how many pairs are done.

    Returns:
        A result whose `effects` are [layers, heads] or [layers, positions]. It draws itself in a notebook.

    Example:
        result = lab.patch(model, clean, corrupt, lab.LogitDiff(" Mary", " John"), site="head")
        print([cell.name for cell in result.top(3)])
    """
    require_model(model)
    settings = read_settings(site=site, method=method, direction=direction, to=to, layers=layers, seed=seed)
    clean_tokens = tokenize_all(model, clean, "clean prompt")
    corrupt_tokens = tokenize_all(model, corrupt, "corrupt prompt")
    spans, notes = _choose_spans(clean_tokens, corrupt_tokens, site, spans)
    pairs = make_pairs(clean_tokens, corrupt_tokens, spans, direction)
    grid = Grid(model, Site(model, site, _layer_numbers(model, settings)), pairs)
    _check_rotations(model, grid, pairs)
    path = None if settings.to is None else DirectPath(model, grid.site, settings.to)

    clean_metrics, corrupt_metrics = _measure_unpatched(model, metric, clean_tokens, corrupt_tokens)
    unpatched, target = (clean_metrics, corrupt_metrics) if direction == "noise" else (corrupt_metrics, clean_metrics)
    # A pair and its mirror image hold the same two prompts, so they count as one.
    clusters = cluster_numbers(frozenset((pair.base.ids, pair.source.ids)) for pair in pairs)
    scale = EffectScale(target - unpatched, clusters, settings.seed)

    inputs = {
        "pairs": [(pair.base.ids, pair.source.ids) for pair in pairs],
        "spans": [list(map(str, spans or ())), [pair.columns for pair in pairs]],
    }
    manifest = make_manifest("patch", model, metric, settings.model_dump(mode="json"), inputs, out)
    with writing(out, manifest, [CHANGES, "cells.csv", "pairs.csv"]) as folder:
        changes = _sweep(model, metric, grid, pairs, unpatched, path, method, folder, progress)
        axis, columns = _label_columns(grid, spans, clean_tokens[0], corrupt_tokens[0])
        cells = [
            PatchCell(**cell._asdict(), name=_name(cell, axis, columns), effect=scale.effect(own))
            for cell, own in zip(grid.cells, changes, strict=True)
        ]
        result = PatchResult(
            settings=settings,
            metric=describe_metric(metric),
            n_layers=1 if site == "embedding" else model.n_layers,
            axis=axis,
            columns=columns,
            cells=cells,
            clean=mean_estimate(clean_metrics, clusters),
            corrupt=mean_estimate(corrupt_metrics, clusters),
            pairs=_pair_metrics(clean_tokens, corrupt_tokens, clean_metrics, corrupt_metrics),
            notes=notes + _notes(model, grid, scale),
        )
        if method == "attribution":
            _check_exactly(model, metric, grid, pairs, unpatched, result.top(N_CHECKED), scale)
        return store(folder, result, ("cells", "pairs"))


def _choose_spans(
    clean: Sequence[Tokens], corrupt: Sequence[Tokens], site: str, spans: Spans | None
) -> tuple[Spans | None, list[str]]:
    """Give the spans to patch, where None means every position, and the notes that say so."""
    if len(clean) != len(corrupt):
        raise InputError(f"there are {len(clean)} clean prompts but {len(corrupt)} corrupt prompts")
    if site not in HEAD_SITES:
        if spans is None:
            require_one_length(clean, corrupt)
        return spans, []
    if spans is not None:
        return spans, [f"Heads were patched only at these spans: {', '.join(map(str, spans))}."]
    unequal = describe_unequal_pair(clean, corrupt)
    if unequal:
        return {"last token": -1}, [f"Heads were patched only at the last token, because {unequal}."]
    return None, []


def _layer_numbers(model: Model, settings: PatchSettings) -> list[int]:
    count = model.n_layers
    if settings.layers is None:
        return [0] if settings.site == "embedding" else list(range(count))
    if not settings.layers:
        raise InputError("layers is empty; name at least one")
    for layer in settings.layers:
        if not -count <= layer < count:
            raise InputError(f"layer {layer} is out of range: the model has layers 0 to {count - 1}")
    return sorted({layer % count for layer in settings.layers})


def _measure_unpatched(
    model: Model, metric: Metric, clean: Sequence[Tokens], corrupt: Sequence[Tokens]
) -> tuple[Floats, Floats]:
    """Both prompts of a pair go in one call, so that their common start runs once."""
    for side in answers_of(metric) if isinstance(metric, LogitDiff) else ():
        if len(side) not in (1, len(clean)):
            raise InputError(f"the LogitDiff lists {len(side)} tokens on a side, and there are {len(clean)} pairs")
    numbers = list(range(len(clean)))
    values = model.measure([*clean, *corrupt], metric, index=numbers * 2).double().numpy()
    clean_metrics, corrupt_metrics = np.split(values, 2)
    _require_finite(clean_metrics + corrupt_metrics, "without a patch")
    require_gap(clean_metrics, corrupt_metrics)
    return clean_metrics, corrupt_metrics


def _sweep(
    model: Model,
    metric: Metric,
    grid: Grid,
    pairs: Sequence[Pair],
    unpatched: Floats,
    path: DirectPath | None,
    method: str,
    folder: RunFolder,
    progress: Progress,
) -> Floats:
    """Give each patch's change in the metric as [cells, pairs]. The folder keeps the pairs that are done."""
    stored = folder.path / CHANGES
    changes = load_file(stored)["changes"] if stored.is_file() else np.zeros((len(grid.cells), 0))
    entries_per_token = grid.site.entries_per_token + (path.entries_per_token if path else 0)
    progress("patching pairs", changes.shape[1], len(pairs))
    rows_per_pair = len(grid.cells) if method == "exact" else 1
    for group in in_groups(pairs[changes.shape[1] :], entries_per_token, rows_per_pair):
        if method == "exact":
            added = exact_changes(model, metric, grid, grid.cells, group, unpatched, path)
        else:
            added = estimated_changes(model, metric, grid, group)
        changes = np.concatenate([changes, added], axis=1)
        _require_finite(changes.sum(axis=0), "under a patch")
        folder.write(CHANGES, save({"changes": changes}))
        progress("patching pairs", changes.shape[1], len(pairs))
    return changes


def _check_exactly(
    model: Model,
    metric: Metric,
    grid: Grid,
    pairs: Sequence[Pair],
    unpatched: Floats,
    checked: Sequence[PatchCell],
    scale: EffectScale,
) -> None:
    cells = [Cell(cell.layer, cell.column) for cell in checked]
    groups = in_groups(pairs, grid.site.entries_per_token)
    changes = np.concatenate([exact_changes(model, metric, grid, cells, group, unpatched) for group in groups], axis=1)
    _require_finite(changes.sum(axis=0), "under a patch")
    for cell, own in zip(checked, changes, strict=True):
        cell.exact = scale.share(own)


def _require_finite(by_pair: Floats, when: str) -> None:
    for number in np.flatnonzero(~np.isfinite(by_pair)):
        raise InputError(f"pair {number + 1}: the metric is NaN or infinite {when}")


def _label_columns(grid: Grid, spans: Spans | None, clean: Tokens, corrupt: Tokens) -> tuple[Any, list[str]]:
    if grid.by_head:
        return "head", [str(head) for head in range(grid.n_columns)]
    if spans is not None:
        return "span", [str(name) for name in spans]
    pieces = zip(clean.pieces, corrupt.pieces, strict=True)
    return "position", [
        first if first == second else f"{first} / {second.removeprefix(' ')}" for first, second in pieces
    ]


def _name(cell: Cell, axis: str, columns: Sequence[str]) -> str:
    if axis == "head":
        return f"{cell.layer}.{cell.column}"
    if axis == "span":
        return f"layer {cell.layer}, {columns[cell.column]}"
    return f"layer {cell.layer}, token {cell.column} ({columns[cell.column]!r})"


def _pair_metrics(
    clean: Sequence[Tokens], corrupt: Sequence[Tokens], clean_metrics: Floats, corrupt_metrics: Floats
) -> list[PairMetrics]:
    return [
        PairMetrics(
            pair=number,
            clean="".join(clean[number].pieces),
            corrupt="".join(corrupt[number].pieces),
            clean_metric=clean_metrics[number],
            corrupt_metric=corrupt_metrics[number],
        )
        for number in range(len(clean))
    ]


def _check_rotations(model: Model, grid: Grid, pairs: Sequence[Pair]) -> None:
    if grid.site.name not in ("query", "key") or not model.has_rotary_positions:
        return
    for number, pair in enumerate(pairs, start=1):
        if any(link.base != link.source for column in pair.columns for link in column):
            raise InputError(
                f"pair {number} would move a {grid.site.name} to another position, and in this model it carries the "
                "rotation of its own position. Use pairs of equal length, or the head site"
            )


def _notes(model: Model, grid: Grid, scale: EffectScale) -> list[str]:
    notes = []
    if scale.n == 1:
        notes.append("One pair gives no intervals.")
    elif not scale.is_bounded:
        notes.append(
            "These pairs do not show that the clean and the corrupt mean differ. The effects are shares of that "
            "difference, so they have no intervals and may be far off. Add pairs, or choose pairs that differ more."
        )
    if grid.site.missing:
        notes.append(f"{grid.site.describe_missing()}, so those cells are missing.")
    dtype = model.describe().dtype
    if dtype in ("bfloat16", "float16"):
        notes.append(f"The model ran in {dtype}, whose rounding can hide small effects. Load it in float32 for those.")
    return notes
