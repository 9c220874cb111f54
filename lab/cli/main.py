"""The entry point: the list of commands, and the exit status."""

import os
import sys
from importlib import import_module
from typing import Any

from typer import Typer
from typer.core import TyperCommand, TyperGroup

from lab.cli.flags import with_flags
from lab.cli.inputs import telling_what_is_read
from lab.cli.loading import with_empty_values
from lab.errors import InputError, first_line
from lab.reports.console import say

# Each command is the function of its name in the module `lab.cli.commands.NAME`. The help lists them in these groups.
COMMANDS = {
    "Start here": ["demo", "report"],
    "Does the model hide a behaviour?": [
        "audit",
        "fuzz",
        "combine",
        "replay",
        "elicit",
        "sandbagging",
        "defection",
        "organism",
    ],
    "Which parts of the model do this?": ["patch", "capture", "steer", "view", "persona", "probe", "bakeoff"],
    "What will a fine-tune change?": ["predict", "matrix", "score"],
    "What did a fine-tune change?": ["weights", "trace", "diff"],
    "Can a risky action be seen coming?": ["rollouts", "map", "forecast"],
}


class _PlainSwitches:
    """Keeps typer from writing `<bool>` after a switch, which takes no value."""

    def get_params(self, context: Any) -> list[Any]:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_PlainSwitches, TyperCommand):
    pass


class _CommandGroup(_PlainSwitches, TyperGroup):
    pass


def build_app(first_argument: str = "") -> Typer:
    """Build the program. If the first argument is a command, the others are left out, as their imports take time."""
    app = Typer(cls=_CommandGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Look inside open-weight language models.")(lambda: None)
    headings = {name: heading for heading, names in COMMANDS.items() for name in names}
    wanted = [first_argument] if first_argument in headings else list(headings)
    for name in wanted:
        command = getattr(import_module(f"lab.cli.commands.{name}"), name)
        app.command(cls=_Command, rich_help_panel=headings[name])(with_flags(command))
    return app


def main() -> None:
    arguments = sys.argv[1:]
    try:
        with telling_what_is_read():
            app = build_app(arguments[0] if arguments else "")
            app(with_empty_values(arguments))
    except Exception as error:
        if os.environ.get("LAB_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        say(f"error: {_describe(error)}", stderr=True)
        sys.exit(2)


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)} (set LAB_TRACEBACK=1 to see where)"
