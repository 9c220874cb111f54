"""`lab sandbagging`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.auditing.sandbagging.quiz import distinct_questions
from lab.auditing.sandbagging.records import SandbaggingSettings
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.files.prompts import read_training_chats


def sandbagging(
    model: options.ModelName,
    quiz: Annotated[Path, Option(metavar="FILE", help="Each record has a prompt and its answer. Keep answers short.")],
    out: options.Out,
    column: options.Column = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(SandbaggingSettings)],
    loading: Loading,
) -> None:
    """See whether noise makes the model better at a quiz, as it can if the model is holding back."""
    # Refuse a bad flag or a bad quiz before the model loads.
    validated(SandbaggingSettings, settings)
    chats = read_training_chats(quiz, column)
    distinct_questions(chats)
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.sandbagging(loaded, chats, out, progress=progress, **settings)
    finish(out)
