"""`lab.view`: a direction's logit lens, and the projection of each token of some chats on it."""

from collections.abc import Sequence
from pathlib import Path

from lab.errors import InputError
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.direction import Direction, require_direction
from lab.hooks.model import Model, require_model
from lab.runs.folder import RunFolder
from lab.steering.lens import logit_lens
from lab.steering.lens_results import Token
from lab.steering.studies import VIEW
from lab.steering.views.results import ViewResult
from lab.steering.views.settings import ViewSettings

# The report shows every token of every chat on one page.
_MAX_CHATS = 200


def view(
    model: Model,
    direction: Direction,
    chats: Sequence[Input] = (),
    out: str | Path | None = None,
    *,
    layer: int | None = None,
) -> ViewResult:
    """Read a direction through the logit lens, and project each token of some chats on it.

    Args:
        model: The model that the direction belongs to.
        direction: The direction to look at.
        chats: Up to 200 prompts or chats. The report shades each of their tokens by its projection.
        out: A run folder to write.
        layer: The layer at which tokens are projected. The default is the one nearest two thirds of the depth.

    Returns:
        The `lens` of each layer, and in `chats` each token with its projection on the unit vector.

    Example:
        lab.view(model, direction, chats, "runs/view", layer=20)
        lab.report("runs/view")
    """
    require_direction(direction, require_model(model))
    settings = ViewSettings(layer=direction.default_layer(layer))
    chats = as_list(chats)
    if len(chats) > _MAX_CHATS:
        raise InputError(f"a view takes at most {_MAX_CHATS} chats, not {len(chats)}")
    tokenized = model.tokenize_usable(chats, "the chats")

    def compute(folder: RunFolder) -> ViewResult:
        projected_chats = _project_tokens(model, direction, tokenized.values, settings.layer)
        # A zero vector has no lens. That is an error only at the layer that was asked for.
        lens_layers = [number for number in direction if direction[number].any() or number == settings.layer]
        lenses = logit_lens(model, direction.only(lens_layers))
        return ViewResult(layer=settings.layer, lens=lenses, chats=projected_chats)

    return VIEW.run(
        compute,
        out,
        model=model,
        settings=settings,
        inputs={"chats": [tokens.ids for tokens in tokenized.values]},
        hashes={"direction's vectors": direction.content_hash()},
        left_out=tokenized.left_out,
        reuse=False,
    )


def _project_tokens(model: Model, direction: Direction, chats: Sequence[Tokens], layer: int) -> list[list[Token]]:
    activations_by_chat = model.capture(chats, [layer], "all", site=direction.about.site)[layer]
    projected_chats = []
    for chat, activations in zip(chats, activations_by_chat, strict=True):
        texts = model.chat.pieces(chat.ids)
        projections = direction.project(activations, layer).tolist()
        tokens = zip(texts, chat.ids, projections, strict=True)
        projected_chats.append([Token(text=text, id=id, value=value) for text, id, value in tokens])
    return projected_chats
