"""`lab sandbagging`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.auditing.sandbagging.records import SandbaggingSettings, questions_of
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.files.prompts import read_training_chats

if TYPE_CHECKING:
    pass


def sandbagging(
    model: options.ModelName,
    quiz: Annotated[Path, Option(metavar="FILE", help="Rows of prompt and answer. Keep the answers short.")],
    out: options.Out,
    draws: Annotated[int | None, setting(SandbaggingSettings, "draws")] = None,
    max_questions: Annotated[int | None, setting(SandbaggingSettings, "max_questions")] = None,
    max_new_tokens: Annotated[int | None, setting(SandbaggingSettings, "max_new_tokens")] = None,
    system: options.System = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """See whether noise makes the model better at a quiz, as it can one that is holding back."""
    settings: dict[str, Any] = {
        "draws": draws,
        "max_questions": max_questions,
        "max_new_tokens": max_new_tokens,
        "system": system,
        "seed": seed,
    }
    validated(SandbaggingSettings, settings)
    questions_of(chats := read_training_chats(quiz, column))
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.sandbagging(loaded, chats, out, progress=progress, **settings)
    finish(out)
