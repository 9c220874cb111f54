"""`lab.probe` and `lab.probe_activations`: check the examples, get their activations, and fit every cell."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.chats import as_turns, ends_in_reply
from lab.errors import InputError, validated
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.probes.cells import fit_cells
from lab.probes.folds import FoldPlan, plain_list
from lab.probes.probe import save_probes
from lab.probes.records import DEFAULT_READ_POINTS, PROBES_FILE, ProbeResult, ProbeSettings, layers_at_tenths
from lab.probes.studies import PROBE
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RunFolder
from lab.runs.manifest import Manifest
from lab.runs.result import set_origin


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
    """Test whether a linear probe can read a label from the activations. The model runs once on each chat.

    Args:
        model: The model to probe.
        chats: The examples.
        labels: Each chat's label, such as 0 or 1.
        out: The run folder. Without one, no files are kept.
        groups: Each chat's group. A group is never split between training and testing. By default, the chats that
            share their last user turn are one group.
        pairs: Each chat's pair. The chats of a pair differ mainly in their label.
        at: One or more read points. The default is "last_prompt", with "mean_response" and "last_response" if a chat
            has a reply.
        layers: The layers to probe. The default is those at 10%, 20%, ... 90% of the depth.
        progress: A function that is told a stage, how much of it is done, and its size.
        **options: The settings `readouts`, `components`, `permutations` and `seed`.

    Returns:
        The figures of each read point, layer and readout, an unbiased AUROC for the best of them, and the probes.

    Example:
        result = lab.probe(model, chats, labels, "runs/probe", layers=[4, 12])
        print(result.best.auroc, result.best.p_value)
    """
    settings = validated(ProbeSettings, options)
    chats = as_list(chats)
    if len(chats) != len(labels):
        raise InputError(f"there are {len(chats)} chats but {len(labels)} labels")
    FoldPlan(labels, groups, pairs)  # This refuses bad labels before any time goes into tokenising.

    usable = require_model(model).tokenize_usable(chats, "the chats")
    tokens = usable.values
    chats = usable.pick(chats)
    if groups is None:
        groups = [_last_question(chat) or item.prompt for chat, item in zip(chats, tokens, strict=True)]
    else:
        groups = usable.pick(plain_list(groups))
    if pairs is not None:
        pairs = usable.pick(plain_list(pairs))
    plan = FoldPlan(usable.pick(plain_list(labels)), groups, pairs, settings.seed)

    points = _read_points(at, chats, tokens)
    layer_numbers = model.layer_numbers(layers_at_tenths(model.n_layers) if layers is None else layers)
    model.check_read_points(tokens, points)
    record = model.record()
    token_ids = [item.ids for item in tokens]

    def compute(folder: RunFolder) -> ProbeResult:
        texts = [model.chat.decode(ids) or " ".join(map(str, ids)) for ids in token_ids]
        activations = model.capture_points(tokens, layer_numbers, points, progress)
        result = fit_cells(activations, plan, settings, texts, record, progress)
        save_probes(folder.path / PROBES_FILE, {result.best.cell: result.probe()} | result.probes)
        result.probe().direction.save(folder.path / DIRECTION)
        return result

    annotations = [plan.labels.tolist(), plan.groups.tolist(), None if plan.pairs is None else plan.pairs.tolist()]
    return PROBE.run(
        compute,
        out,
        model=record,
        settings=settings.model_dump() | {"at": points, "layers": layer_numbers},
        inputs={"rows": [token_ids, annotations]},
        left_out=usable.left_out,
    )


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
    """Run the probe suite on activations that you already have.

    Args:
        activations: Tensors or arrays [examples, width], as `{read point: {layer: activations}}`.
        labels: Each example's label, such as 0 or 1.
        groups: Each example's group. A group is never split between training and testing.
        pairs: Each example's pair. The examples of a pair differ mainly in their label.
        texts: Each example's text, for the baseline that sees no activations.
        progress: A function that is told a stage, how much of it is done, and its size.
        **options: The settings `readouts`, `components`, `permutations` and `seed`.

    Returns:
        The same kind of result as `lab.probe` gives.

    Example:
        lab.probe_activations({"last_prompt": model.capture(chats, layers=[12])}, labels)
    """
    settings = validated(ProbeSettings, options)
    if not isinstance(activations, Mapping) or not all(isinstance(part, Mapping) for part in activations.values()):
        raise InputError('give activations by read point and layer, such as {"last_prompt": model.capture(chats)}')
    if texts is not None and (len(texts) != len(labels) or not all(isinstance(text, str) and text for text in texts)):
        raise InputError(f"texts must be {len(labels)} strings, one for each label, and none empty")
    plan = FoldPlan(labels, groups, pairs, settings.seed)
    result = fit_cells(activations, plan, settings, texts, None, progress)
    # There is no run folder, but a notebook needs the kind and the settings to show the report.
    set_origin(result, Manifest(kind=PROBE.kind, settings=settings.model_dump()))
    return result


def _last_question(chat: Any) -> str | None:
    questions = [turn.get("content") for turn in as_turns(chat) if turn.get("role") == "user"]
    return " ".join(str(questions[-1]).split()) if questions else None


def _read_points(at: str | Sequence[str] | None, chats: Sequence[Any], tokens: Sequence[Tokens]) -> list[str]:
    if isinstance(at, str):
        return [at]
    if at:
        return list(dict.fromkeys(at))
    has_reply = any(item.reply for item in tokens) or any(map(ends_in_reply, chats))
    return list(DEFAULT_READ_POINTS) if has_reply else ["last_prompt"]
