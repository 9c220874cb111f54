"""Flags that are derived from a settings class."""

from typing import Annotated, Literal

from pydantic import Field
from typer import Typer
from typer.testing import CliRunner

from lab.cli.flags import FlagsOf, with_flags
from lab.cli.main import COMMANDS
from lab.runs.settings import Flag, NoFlag, Settings


class Example(Settings):
    rounds: int = Field(default=3, description="How many rounds")
    learning_rate: Annotated[float | None, Flag(name="--lr")] = Field(default=None, description="The step size")
    strengths: tuple[float, ...] = Field(default=(0.1, 0.2), description="The strengths")
    layers: tuple[int, ...] = Field(default=(0,), description="The layers")
    norm: Literal["median", "mean"] = Field(default="median", description="The norm")
    cheap: bool = Field(default=False, description="Generate nothing")
    check: bool = Field(default=True, description="Check the result")
    hidden: Annotated[int, NoFlag] = 0


def invoke(*arguments):
    received = []

    def command(*, settings: Annotated[dict, FlagsOf(Example)]):
        received.append(settings)

    app = Typer()
    app.command()(with_flags(command))
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"}), received


def test_a_command_gets_only_the_settings_that_were_given():
    assert invoke()[1] == [{}]
    _, (given,) = invoke("--lr", "0.5", "--strengths", "1,-2", "--layers", "1,3-4", "--cheap", "--no-check")
    assert Example(**given) == Example(learning_rate=0.5, strengths=(1, -2), layers=(1, 3, 4), cheap=True, check=False)


def test_the_help_comes_from_the_settings():
    text = invoke("--help")[0].output
    assert "How many rounds. Default: 3." in text and "Default: 0.1,0.2." in text and "median|mean" in text
    assert "--hidden" not in text


def test_no_help_shows_a_type_after_a_switch(run):
    for command in [[], *([name] for names in COMMANDS.values() for name in names)]:
        status, text, _ = run(*command, "--help")
        assert status == 0 and "--help" in text and "<bool>" not in text
