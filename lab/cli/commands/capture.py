"""`lab capture`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.chats import with_system
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError
from lab.runs.folder import DIRECTION


def capture(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    against: Annotated[
        Path | None, Option(metavar="FILE", help="Also save a direction: the prompts' mean less the mean of these.")
    ] = None,
    ab: Annotated[
        bool, Option("--ab", help="The prompts are A/B questions. Read each answer's letter, and save the direction.")
    ] = False,
    at: Annotated[
        str, Option(help="end_of_system, last_prompt, mean_prompt, mean_response, last_response or all.")
    ] = "last_prompt",
    site: Annotated[
        str, Option(help="residual, attention, mlp, embedding, residual_mid, head, query, key, value or neuron.")
    ] = "residual",
    layers: options.Layers = None,
    system: options.System = None,
    column: options.Column = None,
    seed: Annotated[int, Option(hidden=True)] = 0,
    *,
    loading: Loading,
) -> None:
    """Store activations, of every layer by default. A record's `response` field is its reply."""
    wanted = options.layer_numbers(layers)
    if ab:
        if against or at != "last_prompt":
            raise InputError("--ab compares the answers at their letters, so it takes neither --against nor --at")
        questions = lab.read_ab_questions(prompts, column)
        _capture_answers(loading.model(model), questions, system, wanted, site, out)
    else:
        files = [lab.read_chats(file, column) for file in (prompts, against) if file]
        sides = [chats.holding(with_system(chat, system) for chat in chats) for chats in files]
        if against and at == "all":
            raise InputError("--against needs a read point that pools a prompt's tokens, which `all` does not")
        _capture_prompts(loading.model(model), sides, wanted, at, site, out)
    finish(out)


def _capture_prompts(model: "lab.Model", sides: Sequence[Any], layers: Any, at: Any, site: Any, out: Path) -> None:
    with progress_bars() as progress:
        fitting = [model.tokenize_usable(side, "the prompts").values for side in sides]
        rows = [tokens for side in fitting for tokens in side]
        wanted = options.resolved(layers, model.n_layers)
        captured = model.capture(rows, wanted, at, site=site, out=out, progress=progress)
    if len(sides) == 2:
        _save_direction(lab.Direction.from_activations(model, captured, len(fitting[0]), at), out)


def _capture_answers(model: "lab.Model", questions: Any, system: str | None, layers: Any, site: Any, out: Path) -> None:
    from lab.hooks.chat.ab_answers import tokenize_questions  # It imports torch, which `lab --help` does without.

    tokenized = tokenize_questions(model, questions, system).values
    wanted = options.resolved(layers, model.n_layers)
    with progress_bars() as progress:
        direction = lab.Direction.from_answer_tokens(model, tokenized, wanted, site, progress, out)
    _save_direction(direction, out)


def _save_direction(direction: "lab.Direction", out: Path) -> None:
    file = out.expanduser() / DIRECTION
    if file.exists():
        stored = lab.Direction.load(file)
        if not all(vector.allclose(direction[layer], atol=1e-4) for layer, vector in stored.items()):
            raise InputError(f"{out} holds the direction of another split of these rows. Choose a new folder")
    direction.save(file)
