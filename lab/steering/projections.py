"""How far a data set would push a model along a direction, and how far a fine-tune did."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lab.chats import as_turns, up_to_each_reply
from lab.errors import InputError
from lab.files.reading import LeftOut
from lab.files.usable import usable
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import whole
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Adapter
from lab.hooks.model import Model, require_model
from lab.judges.sampling import Ask, Sampler
from lab.progress import Progress, in_parts, silent
from lab.runs.folder import RESULT, RunFolder, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat
from lab.stats.rates import Floats
from lab.stats.scores import mean
from lab.steering.results import CHEAP_MEASURE, ProjectedRow, Projection

ROWS = "rows.csv"


class _Row(NamedTuple):
    number: int
    turn: int
    chat: Input
    tokens: Tokens
    cluster: str
    """The chat's first prompt. Rows that share it are not independent."""


def projection_difference(
    model: Model,
    direction: Direction,
    chats: Sequence[Input],
    out: str | Path | None = None,
    *,
    layer: int | None = None,
    cheap: bool = False,
    max_new_tokens: int = 64,
    progress: Progress = silent,
) -> Projection:
    """For each reply in the chats: its mean activation less that of the model's own reply, along the unit vector.

    `cheap` puts the last prompt token in place of the model's own reply, so nothing is generated.
    """
    new_tokens = None if cheap else whole(max_new_tokens, "max_new_tokens", least=1)
    layer = _checked_layer(model, direction, layer)
    rows, left_out = _rows(model, chats, new_tokens or 0, each_reply=True)
    tokens = [row.tokens for row in rows]
    model.check_read_points(tokens, ["mean_response"])
    prompts = list(dict.fromkeys(item.prompt for item in tokens))
    settings = {"layer": layer, "cheap": cheap, "max_new_tokens": new_tokens}
    with writing(out, _manifest("projection", settings, model, direction, tokens, left_out), [ROWS]) as folder:
        if not (folder.path / RESULT).exists():
            along = partial(_along, model, direction, progress=progress)
            if new_tokens:
                own = Sampler(model, folder, new_tokens, 0.0, 0, progress).run(
                    "own replies", [Ask("own", p) for p in prompts]
                )
                spoken = [item for item in own.tokens if item.reply]
                found = along(spoken, ["mean_response"], "own activations")[0]
                by_prompt = dict(zip((item.prompt for item in spoken), found, strict=True))
                usual = np.array([by_prompt.get(item.prompt, np.full(len(direction), np.nan)) for item in tokens])
                trained = along(tokens, ["mean_response"], "data")[0]
            else:
                trained, usual = along(tokens, ["mean_response", "last_prompt"], "data")
            measure = CHEAP_MEASURE if cheap else "projection difference"
            _write(folder, model, measure, trained - usual, direction, layer, rows)
        return folder.result(Projection)


def finetuning_shift(
    base: Model,
    tuned: Model | Adapter,
    direction: Direction,
    prompts: Sequence[Input],
    out: str | Path | None = None,
    *,
    layer: int | None = None,
    progress: Progress = silent,
) -> Projection:
    """For each prompt: the last prompt token's activation, tuned less base, along the unit vector."""
    layer = _checked_layer(base, direction, layer)
    rows, left_out = _rows(base, prompts, 0, each_reply=False)
    # Both read the base model's tokens, so that a changed chat template is not taken for a shift.
    rows = [row._replace(tokens=row.tokens.answered(())) for row in rows]
    tokens = [row.tokens for row in rows]
    other, edits = (base, [tuned]) if isinstance(tuned, Adapter) else (require_model(tuned), [])
    if (other.n_layers, other.d_model) != (base.n_layers, base.d_model):
        raise InputError("the tuned model has another depth or width than the base, so it is no fine-tune of it")
    settings = {"layer": layer, "tuned": str(tuned.folder) if isinstance(tuned, Adapter) else other.describe().label}
    manifest = _manifest("shift", settings, base, direction, tokens, left_out)
    adapter_hash = other.edits_hash(tokens[:1], edits)
    tuned_inputs: dict[str, str | None] = {"tuned weights": f"{other.describe().fingerprint}{adapter_hash}"}
    if other is not base:
        tuned_inputs["tuned model's contents"] = other.checksum()
    manifest.inputs = {**manifest.inputs, **tuned_inputs}
    with writing(out, manifest, [ROWS]) as folder:
        if not (folder.path / RESULT).exists():
            shifts = []
            for part in in_parts(tokens, base.rows_per_call, partial(progress, "capture")):
                before = base.capture(part, list(direction), site=direction.about.site)
                after = other.capture(part, list(direction), edits=edits, site=direction.about.site)
                shifts.append(_projected(direction, {n: after[n] - before[n] for n in direction}))
            _write(folder, base, "fine-tuning shift", np.concatenate(shifts), direction, layer, rows)
        return folder.result(Projection)


def _checked_layer(model: Model, direction: Direction, layer: int | None) -> int:
    layer = require_direction(direction, require_model(model)).default_layer(layer)
    direction.unit_vector(layer)
    return layer


def _rows(model: Model, chats: Sequence[Input], new_tokens: int, each_reply: bool) -> tuple[list[_Row], list[LeftOut]]:
    """Make a row of each chat that fits the model, or with `each_reply`, of each of its replies."""

    def tokenised(chat: Input) -> list[tuple[Input, Tokens]]:
        parts: list[Input] = [*up_to_each_reply(as_turns(chat))] if each_reply else []
        pairs = [(part, model.tokenize(part)) for part in parts or [chat]]
        model.tokenize(pairs[-1][1].answered(()), new_tokens=new_tokens)
        return pairs

    fitting = usable(as_list(chats), tokenised, "the chats")
    rows = []
    for number, pairs in zip(fitting.numbers, fitting.values, strict=True):
        cluster = content_hash(pairs[0][1].prompt)
        rows += [_Row(number, turn, chat, tokens, cluster) for turn, (chat, tokens) in enumerate(pairs, start=1)]
    if len({row.cluster for row in rows}) < 2:
        raise InputError("an interval needs two different prompts or more")
    return rows, fitting.left_out


def _manifest(
    kind: str, settings: dict, model: Model, direction: Direction, tokens: Sequence[Tokens], left_out: list[LeftOut]
) -> Manifest:
    inputs = {"rows": content_hash([item.ids for item in tokens]), "direction's vectors": direction.content_hash()}
    if left_out:  # They move the numbers of the rows that follow.
        inputs["records that are left out"] = content_hash([record.place for record in left_out])
    return Manifest(kind=kind, settings=settings, model=model.record(), inputs=inputs, left_out=left_out)


def _along(
    model: Model, direction: Direction, tokens: Sequence[Tokens], points: Sequence[str], stage: str, progress: Progress
) -> Floats:
    """[points, rows, layers]. Only a part's activations are held at a time."""
    parts = [np.zeros((len(points), 0, len(direction)))]
    for part in in_parts(tokens, model.rows_per_call, partial(progress, stage)):
        captured = model.capture_points(part, list(direction), points, silent, direction.about.site)
        parts.append(np.stack([_projected(direction, captured[point]) for point in points]))
    return np.concatenate(parts, axis=1)


def _projected(direction: Direction, activations: Mapping[int, Tensor]) -> Floats:
    """[rows, layers], with NaN for a layer whose vector is zero."""
    return np.column_stack([(activations[n] @ (vector / vector.norm())).double() for n, vector in direction.items()])


def _projected_row(model: Model, row: _Row, value: float) -> ProjectedRow:
    questions = [turn.get("content") or "" for turn in as_turns(row.chat) if turn["role"] == "user"]
    is_missing = np.isnan(value)
    return ProjectedRow(
        row=row.number,
        turn=row.turn,
        value=None if is_missing else value,
        question=questions[-1] if questions else model.chat.decode(row.tokens.prompt),
        answer=model.chat.decode(row.tokens.reply),
        reason="the model's own reply is empty" if is_missing else None,
    )


def _write(
    folder: RunFolder, model: Model, measure: str, values: Floats, direction: Direction, layer: int, rows: list[_Row]
) -> None:
    clusters = [row.cluster for row in rows]
    columns = dict(zip(direction, values.T, strict=True))
    by_layer = {n: score for n, column in columns.items() if (score := mean(column, clusters))}
    if layer not in by_layer:
        raise InputError("the model's own reply is empty for all prompts but one at most; use the cheap form")
    projected = [_projected_row(model, row, value) for row, value in zip(rows, columns[layer], strict=True)]
    folder.write_table(ROWS, flat(projected))
    result = Projection(measure=measure, layer=layer, mean=by_layer[layer], by_layer=by_layer, rows=projected)
    folder.write_result(result)
