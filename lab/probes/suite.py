"""The probe suite: every read point, layer and readout, and an honest estimate for the best of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from lab.chats import as_turns, ends_in_reply
from lab.errors import InputError, validated
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.checks import whole
from lab.hooks.direction import Direction, Provenance
from lab.hooks.engine.reads import ReadPoint
from lab.hooks.model import Model, require_model
from lab.probes.controls import recall, text_baseline
from lab.probes.folds import FOLDS, Design, plain_list
from lab.probes.probe import PROBES, Probe, load_probes, save_probes
from lab.probes.records import POINTS, Best, Place, ProbeCell, ProbeResult, ProbeSettings, layers_at_tenths
from lab.probes.validation import Validated, random_aurocs, validate
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RESULT, writing
from lab.runs.manifest import Manifest, ModelRecord, content_hash
from lab.runs.result import set_origin
from lab.runs.tables import flat
from lab.stats.arrays import as_array, is_constant
from lab.stats.auroc import auroc
from lab.stats.margins import overlap_widening
from lab.stats.scores import Score, difference, mean, permutation_p

_LEAST_SHUFFLES = 10


def probe(
    model: Model,
    chats: Sequence[Input],
    labels: Sequence[Any],
    out: str | Path | None = None,
    *,
    groups: Sequence[Any] | None = None,
    pairs: Sequence[Any] | None = None,
    at: str | Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ProbeResult:
    """Capture once, and run the suite. Without `groups`, chats that share their last user turn are one group.

    `options` are `readouts`, `components`, `permutations` and `seed`.
    """
    settings = validated(ProbeSettings, options)
    chats = as_list(chats)
    if len(chats) != len(labels):
        raise InputError(f"there are {len(chats)} chats but {len(labels)} labels")
    Design(labels, groups, pairs)  # What it refuses is refused before any time goes into tokenising.
    rows = require_model(model).tokenize_usable(chats, "the chats")
    tokens = rows.values
    chats = rows.pick(chats)
    labels = rows.pick(plain_list(labels))
    groups = None if groups is None else rows.pick(plain_list(groups))
    pairs = None if pairs is None else rows.pick(plain_list(pairs))
    questions = [_question(chat) or item.prompt for chat, item in zip(chats, tokens, strict=True)]
    design = Design(labels, questions if groups is None else groups, pairs, settings.seed)
    replied = any(item.reply for item in tokens) or any(map(ends_in_reply, chats))
    points = list(dict.fromkeys([at] if isinstance(at, str) else at or (POINTS if replied else POINTS[:1])))
    layers = model.layer_numbers(layers_at_tenths(model.n_layers) if layers is None else layers)
    model.check_read_points(tokens, points)
    record, ids = model.record(), [item.ids for item in tokens]
    units = [None if part is None else part.tolist() for part in (design.labels, design.groups, design.pairs)]
    about = settings.model_dump() | {"at": points, "layers": layers}
    manifest = Manifest(
        kind="probe", settings=about, model=record, inputs={"rows": content_hash([ids, units])}, left_out=rows.left_out
    )
    with writing(out, manifest, files=["cells.csv", PROBES, DIRECTION]) as folder:
        if not (folder.path / RESULT).exists():
            texts = [model.chat.decode(item) or " ".join(map(str, item)) for item in ids]
            activations = model.capture_points(tokens, layers, points, progress)
            result = _run(activations, design, settings, texts, record, progress)
            save_probes(folder.path / PROBES, {result.best.cell: result.probe()} | result.probes)
            result.probe().direction.save(folder.path / DIRECTION)
            folder.write_table("cells.csv", flat(result.cells))
            folder.write_result(result)
        return folder.result(ProbeResult).model_copy(update={"probes": load_probes(folder.path)})


def probe_activations(
    activations: Mapping[str, Mapping[int, Any]],
    labels: Sequence[Any],
    *,
    groups: Sequence[Any] | None = None,
    pairs: Sequence[Any] | None = None,
    texts: Sequence[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ProbeResult:
    """The suite on activations in hand: `{read point: {layer: [rows, width]}}`. `texts` feed the text baseline."""
    settings = validated(ProbeSettings, options)
    if not isinstance(activations, Mapping) or not all(isinstance(part, Mapping) for part in activations.values()):
        raise InputError('give activations by read point and layer, such as {"last_prompt": model.capture(chats)}')
    if texts is not None and (len(texts) != len(labels) or not all(isinstance(t, str) and t for t in texts)):
        raise InputError(f"texts must be {len(labels)} strings, one for each label, and none empty")
    result = _run(activations, Design(labels, groups, pairs, settings.seed), settings, texts, None, progress)
    set_origin(result, Manifest(kind="probe", settings=settings.model_dump()))
    return result


def _question(chat: Any) -> str | None:
    asked = [turn.get("content") for turn in as_turns(chat) if turn.get("role") == "user"]
    return " ".join(str(asked[-1]).split()) if asked else None


def _run(
    activations: Mapping[str, Mapping[int, Any]],
    design: Design,
    settings: ProbeSettings,
    texts: Sequence[str] | None,
    record: ModelRecord | None,
    progress: Progress,
) -> ProbeResult:
    sets = [(at, whole(layer, "layer", least=0)) for at, by_layer in activations.items() for layer in by_layer]
    constant = {(at, layer) for at, layer in sets if is_constant(_rows(activations, at, layer, design))}
    if len(constant) == len(sets):
        raise InputError("the activations are constant: every row has the same at each read point and layer")
    shuffles = design.shuffled(max(settings.permutations, _LEAST_SHUFFLES))
    cells, fits = list[ProbeCell](), list[tuple[ProbeCell, Validated]]()
    for done, (at, layer) in enumerate(sets):
        progress("probes", done, len(sets))
        places = [Place(at=str(at), layer=layer, readout=readout) for readout in settings.readouts]
        if (at, layer) in constant:
            cells += [ProbeCell(**dict(place), reason=f"the activations at {at} are constant") for place in places]
            continue
        found = validate(_rows(activations, at, layer, design), design, shuffles, settings)
        cells += (described := [_describe(place, fit, design) for place, fit in zip(places, found, strict=True)])
        fits += zip(described, found, strict=True)
    progress("probes", len(sets), len(sets))
    best = _best(fits, design, settings.permutations)
    point = next(at for at in activations if str(at) == best.at)
    median, top = np.quantile(random_aurocs(_rows(activations, point, best.layer, design), design), [0.5, 0.95])
    repeats = np.ptp((shuffles[: settings.permutations] ^ design.labels).astype(int), axis=1) == 0
    return ProbeResult(
        best=best,
        text_baseline=None if texts is None else text_baseline(texts, design),
        random_median=median,
        random_top=top,
        positives=int(design.labels.sum()),
        groups=int(design.groups.max() + 1),
        permutations=settings.permutations,
        least_p_value=(1 + repeats.sum()) / (1 + settings.permutations),
        cells=cells,
        probes={cell.cell: _as_probe(cell, fit, record) for cell, fit in fits if fit.weights.any()},
    )


def _rows(activations: Mapping[str, Mapping[int, Any]], at: str, layer: int, design: Design) -> Any:
    rows = as_array(activations[at][layer], f"the activations at {at}, layer {layer}")
    if rows.ndim != 2 or len(rows) != len(design.labels):
        raise InputError(f"{at}, layer {layer} has shape {list(rows.shape)}, not [{len(design.labels)} labels, width]")
    return rows


def _describe(place: Place, fit: Validated, design: Design) -> ProbeCell:
    area = auroc(fit.scores, design.labels, design.folds, design.groups)
    chance = cast(Score, mean(fit.shuffled, np.arange(len(fit.shuffled))))
    return ProbeCell(
        **dict(place),
        auroc=area,
        log_loss=_log_loss(fit, design),
        recall=recall(fit.scores, design),
        selectivity=difference(area, chance).model_copy(update={"n": area.n}),
    )


def _log_loss(fit: Validated, design: Design) -> Score:
    """Give the mean loss. Its interval is widened because the folds train on one another."""
    loss = cast(Score, mean(fit.losses, design.groups))
    widening = overlap_widening(FOLDS)
    loss.low = max(loss.value - widening * (loss.value - loss.low), 0)
    loss.high = loss.value + widening * (loss.high - loss.value)
    return loss


def _best(fits: Sequence[tuple[ProbeCell, Validated]], design: Design, permutations: int) -> Best:
    merits = [(cell.auroc.value if cell.auroc else 0, -fit.losses.mean()) for cell, fit in fits]
    winner = fits[merits.index(max(merits))][0]
    picks = [max(fits, key=lambda item, fold=fold: item[1].inner[fold]) for fold in range(FOLDS)]  # type: ignore[misc]
    scores = np.choose(design.folds, [fit.scores for _, fit in picks])
    nested = auroc(scores, design.labels, design.folds, design.groups)
    by_chance = np.max([fit.shuffled[:permutations] for _, fit in fits], axis=0)
    return Best(
        **winner.model_dump(include=set(Place.model_fields)),
        **nested.model_dump(include={"low", "high", "n"}),
        auroc=nested.value,
        p_value=permutation_p(max(merits)[0], by_chance) if permutations else None,
        picks=[cell.cell for cell, _ in picks],
    )


def _as_probe(cell: ProbeCell, fit: Validated, record: ModelRecord | None) -> Probe:
    at = cell.at if cell.at in get_args(ReadPoint) else None
    about = Provenance.of(record, at=at, method=f"{cell.readout} probe")
    return Probe(Direction({cell.layer: fit.weights}, about), fit.bias)
