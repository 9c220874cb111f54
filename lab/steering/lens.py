"""Looking at a direction: the tokens that it promotes, and where a chat lies along it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.checks import whole
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Patch
from lab.hooks.model import Model, require_model
from lab.runs.folder import writing
from lab.runs.manifest import Manifest, content_hash
from lab.stats.arrays import as_array
from lab.steering.results import Lens, Token, View

MOST_CHATS_IN_A_VIEW = 200
_VECTORS_A_CALL = 256


def logit_lens(model: Model, vectors: Any, top: int = 10) -> list[Lens]:
    """What the model's final norm and head make of each layer of a direction, or of each activation.

    Activations are [d_model], [n, d_model], or a capture, whose rows come layer by layer.
    """
    top, width = whole(top, "top", least=1), require_model(model).d_model
    if isinstance(vectors, Direction):
        require_direction(vectors, model)
        # At a usual length, so that the norm's epsilon plays no part. The two ends' difference drops every bias.
        ends = torch.stack([vectors.unit_vector(layer) for layer in vectors]) * model.default_norms()[-1]
        return [
            Lens(layer=layer, top=_tokens(model, logits, top), bottom=_tokens(model, logits, top, largest=False))
            for layer, logits in zip(vectors, (head(model, ends) - head(model, -ends)) / 2, strict=True)
        ]
    lenses = []
    for layer, values in vectors.items() if isinstance(vectors, Mapping) else [(None, vectors)]:
        rows = torch.atleast_2d(torch.tensor(as_array(values, "the activations"), dtype=torch.float32))
        if rows.shape[1:] != (width,):
            raise InputError(f"the activations have shape {list(rows.shape)}, but the model's width is {width}")
        for part in rows.split(_VECTORS_A_CALL) if len(rows) else ():
            lenses += [Lens(layer=layer, top=_tokens(model, row, top)) for row in head(model, part).softmax(-1)]
    return lenses


def view(
    model: Model,
    direction: Direction,
    chats: Sequence[Input] = (),
    out: str | Path | None = None,
    *,
    layer: int | None = None,
) -> View:
    """Each token's projection on the direction, and its logit lens. `lab.report(out)` shades the tokens."""
    layer = require_direction(direction, require_model(model)).default_layer(layer)
    chats = as_list(chats)
    if len(chats) > MOST_CHATS_IN_A_VIEW:
        raise InputError(f"a view takes at most {MOST_CHATS_IN_A_VIEW} chats, not {len(chats)}")
    fitting = model.tokenize_usable(chats, "the chats")
    tokens = fitting.values
    inputs = {"chats": content_hash([item.ids for item in tokens]), "direction's vectors": direction.content_hash()}
    manifest = Manifest(
        kind="view", settings={"layer": layer}, model=model.record(), inputs=inputs, left_out=fitting.left_out
    )
    with writing(out, manifest) as folder:
        captured, shaded = model.capture(tokens, [layer], "all", site=direction.about.site)[layer], []
        for item, rows in zip(tokens, captured, strict=True):
            parts = zip(model.chat.pieces(item.ids), item.ids, direction.project(rows, layer).tolist(), strict=True)
            shaded.append([Token(text=text, id=token, value=value) for text, token, value in parts])
        nonzero = direction.only(n for n in direction if direction[n].any() or n == layer)
        folder.write_result(result := View(layer=layer, lens=logit_lens(model, nonzero), chats=shaded))
        return folder.attach(result)


def head(model: Model, vectors: Tensor) -> Tensor:
    """Logits of last-layer vectors, through the model's own forward pass, so that its scaling and caps apply."""
    edits = [[Patch(vector, -1)] for vector in vectors]
    return model.logits([[0]] * len(edits), edits=edits)


def _tokens(model: Model, values: Tensor, count: int, largest: bool = True) -> list[Token]:
    # A head often has spare rows, which no token uses.
    used = values[: len(model.tokenizer)] if model.tokenizer else values
    ids = used.topk(min(count, len(used)), largest=largest).indices.tolist()
    return [Token(text=model.chat.pieces([token])[0], id=token, value=float(used[token])) for token in ids]
