"""`lab.patch`: which activations carry the difference between two prompts?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lab.circuits.grid import CellIndex, PatchGrid, SiteLayers
from lab.circuits.pairs import AlignedPair, Spans, describe_unequal_pair, make_pairs, require_one_length, tokenize_all
from lab.circuits.paths import DirectPath
from lab.circuits.results import PairMetrics, PatchCell, PatchResult
from lab.circuits.run_records import answer_tokens, describe_metric, metric_hash, model_record
from lab.circuits.settings import HEAD_SITES, PatchSettings, PatchSite, Receiver, read_settings
from lab.circuits.statistics import EffectScale, cluster_numbers, mean_estimate, require_finite, require_gap
from lab.circuits.studies import PATCH
from lab.circuits.sweep import PatchSweep
from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.metrics import LogitDiff, Metric
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.stats.arrays import Floats

# Attribution patching checks as many cells exactly as the report lists.
_CELLS_TO_CHECK = 10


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
    grid = PatchGrid(model, SiteLayers(model, site, _layer_numbers(model, settings)), pairs)
    _check_rotations(model, grid, pairs)
    path = None if settings.to is None else DirectPath(model, grid.site, settings.to)

    clean_metrics, corrupt_metrics = _measure_unpatched(model, metric, clean_tokens, corrupt_tokens)
    base_metrics = clean_metrics if direction == "noise" else corrupt_metrics
    source_metrics = corrupt_metrics if direction == "noise" else clean_metrics
    # A pair and its mirror image hold the same two prompts, so they count as one.
    clusters = cluster_numbers(frozenset((pair.base.ids, pair.source.ids)) for pair in pairs)
    scale = EffectScale(source_metrics - base_metrics, clusters, settings.seed)
    sweep = PatchSweep(model, metric, grid, pairs, base_metrics, path)

    def measure_effects(folder: RunFolder) -> PatchResult:
        changes = sweep.changes(method, folder, progress)
        axis, columns = _label_columns(grid, spans, clean_tokens[0], corrupt_tokens[0])
        cells = [
            PatchCell(
                layer=cell.layer, column=cell.column, name=_name(cell, axis, columns), effect=scale.effect(cell_changes)
            )
            for cell, cell_changes in zip(grid.cells, changes, strict=True)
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
            _add_exact_effects(result.top(_CELLS_TO_CHECK), sweep, scale)
        return result

    return PATCH.run(
        measure_effects,
        out,
        model=model_record(model, out),
        settings=settings.model_dump(mode="json"),
        inputs=_run_inputs(pairs, spans),
        hashes={"metrics": metric_hash(metric)},
    )


def _run_inputs(pairs: Sequence[AlignedPair], spans: Spans | None) -> dict[str, Any]:
    span_names = [str(name) for name in spans or ()]
    return {
        "pairs": [(pair.base.ids, pair.source.ids) for pair in pairs],
        "spans": [span_names, [pair.columns for pair in pairs]],
    }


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
    n_layers = model.n_layers
    if settings.layers is None:
        return [0] if settings.site == "embedding" else list(range(n_layers))
    if not settings.layers:
        raise InputError("layers is empty; name at least one")
    for layer in settings.layers:
        if not -n_layers <= layer < n_layers:
            raise InputError(f"layer {layer} is out of range: the model has layers 0 to {n_layers - 1}")
    return sorted({layer % n_layers for layer in settings.layers})


def _measure_unpatched(
    model: Model, metric: Metric, clean: Sequence[Tokens], corrupt: Sequence[Tokens]
) -> tuple[Floats, Floats]:
    """Give the metric of each clean prompt and of each corrupt prompt."""
    if isinstance(metric, LogitDiff):
        for side in answer_tokens(metric):
            if len(side) not in (1, len(clean)):
                raise InputError(f"the LogitDiff lists {len(side)} tokens on a side, and there are {len(clean)} pairs")
    # Both prompts of a pair go in one call, so that their common start runs once.
    numbers = list(range(len(clean)))
    values = model.measure([*clean, *corrupt], metric, index=numbers * 2).double().numpy()
    clean_metrics, corrupt_metrics = np.split(values, 2)
    require_finite(clean_metrics + corrupt_metrics, "pair", "without a patch")
    require_gap(clean_metrics, corrupt_metrics)
    return clean_metrics, corrupt_metrics


def _add_exact_effects(cells: Sequence[PatchCell], sweep: PatchSweep, scale: EffectScale) -> None:
    """Patch these cells exactly, and store each effect beside the cell's estimate."""
    changes = sweep.exact_changes([CellIndex(cell.layer, cell.column) for cell in cells])
    for cell, cell_changes in zip(cells, changes, strict=True):
        cell.exact = scale.share(cell_changes)


def _label_columns(grid: PatchGrid, spans: Spans | None, clean: Tokens, corrupt: Tokens) -> tuple[Any, list[str]]:
    """Say whether the grid's columns are heads, spans or positions, and label each of them."""
    if grid.by_head:
        return "head", [str(head) for head in range(grid.n_columns)]
    if spans is not None:
        return "span", [str(name) for name in spans]
    labels = []
    for clean_token, corrupt_token in zip(clean.pieces, corrupt.pieces, strict=True):
        if clean_token == corrupt_token:
            labels.append(clean_token)
        else:
            labels.append(f"{clean_token} / {corrupt_token.removeprefix(' ')}")
    return "position", labels


def _name(cell: CellIndex, axis: str, columns: Sequence[str]) -> str:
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


def _check_rotations(model: Model, grid: PatchGrid, pairs: Sequence[AlignedPair]) -> None:
    """Refuse to move a query or a key to another position in a model with rotary embeddings."""
    if grid.site.name not in ("query", "key") or not model.has_rotary_positions:
        return
    for number, pair in enumerate(pairs, start=1):
        if any(link.base != link.source for column in pair.columns for link in column):
            raise InputError(
                f"pair {number} would move a {grid.site.name} to another position, and in this model it carries the "
                "rotation of its own position. Use pairs of equal length, or the head site"
            )


def _notes(model: Model, grid: PatchGrid, scale: EffectScale) -> list[str]:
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
