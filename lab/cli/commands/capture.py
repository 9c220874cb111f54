"""`lab capture`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.chats import with_system
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError
from lab.hooks.studies import CaptureSettings
from lab.runs.folder import DIRECTION

# A stored direction counts as the same one if no entry differs by more than rounding does.
_SAME_DIRECTION_TOLERANCE = 1e-4


def capture(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    against: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also save a direction: the prompts' mean minus the mean of this file's prompts."),
    ] = None,
    ab: Annotated[
        bool, Option("--ab", help="The prompts are A/B questions. Read each answer's letter, and save the direction.")
    ] = False,
    system: options.System = None,
    column: options.Column = None,
    seed: Annotated[int, Option(hidden=True)] = 0,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(CaptureSettings)],
    loading: Loading,
) -> None:
    """Store activations, of every layer by default. A record's `response` field is its reply."""
    chosen = dict(CaptureSettings()) | settings
    if ab:
        if against or chosen["at"] != "last_prompt":
            raise InputError("--ab compares the answers at their letters, so it takes neither --against nor --at")
        questions = lab.read_ab_questions(prompts, column)
        _capture_answers(loading.model(model), questions, system, chosen["layers"], chosen["site"], out)
    else:
        files = [prompts] if against is None else [prompts, against]
        groups = [_read_chats(file, column, system) for file in files]
        if against and chosen["at"] == "all":
            raise InputError("--against needs a read point that pools a prompt's tokens, which `all` does not")
        _capture_prompts(loading.model(model), groups, out, **chosen)
    finish(out)


def _read_chats(file: Path, column: str | None, system: str | None) -> Any:
    chats = lab.read_chats(file, column)
    return chats.holding(with_system(chat, system) for chat in chats)


def _capture_prompts(model: "lab.Model", groups: Sequence[Any], out: Path, layers: Any, at: Any, site: Any) -> None:
    """Capture one group of prompts, or capture two and save the difference of their means."""
    with progress_bars() as progress:
        usable_groups = [model.tokenize_usable(group, "the prompts").values for group in groups]
        tokenized = [tokens for group in usable_groups for tokens in group]
        layers = options.resolved(layers, model.n_layers)
        activations = model.capture(tokenized, layers, at, site=site, out=out, progress=progress)
    if len(groups) == 2:
        n_positive = len(usable_groups[0])
        _save_direction(lab.Direction.from_activations(model, activations, n_positive, at), out)


def _capture_answers(model: "lab.Model", questions: Any, system: str | None, layers: Any, site: Any, out: Path) -> None:
    """Capture each answer of each A/B question, and save the direction from the other answers to the matching ones."""
    from lab.hooks.chat.ab_answers import tokenize_questions  # It imports torch, which `lab --help` does without.

    tokenized = tokenize_questions(model, questions, system).values
    layers = options.resolved(layers, model.n_layers)
    with progress_bars() as progress:
        direction = lab.Direction.from_answer_tokens(model, tokenized, layers, site, progress, out)
    _save_direction(direction, out)


def _save_direction(direction: "lab.Direction", out: Path) -> None:
    """Save the direction, unless the folder holds one that came from splitting the same prompts another way."""
    file = out.expanduser() / DIRECTION
    if file.exists():
        for layer, stored_vector in lab.Direction.load(file).items():
            if not stored_vector.allclose(direction[layer], atol=_SAME_DIRECTION_TOLERANCE):
                raise InputError(f"{out} holds the direction of another split of these rows. Choose a new folder")
    direction.save(file)
