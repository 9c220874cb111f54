"""The arguments that commands share."""

import re
import runpy
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lab.errors import InputError
from lab.hooks.hook_names import named_point
from lab.judges.verdicts import Judge

_MODEL = "Model"
_NUMBER_OR_RANGE = re.compile(r"(?P<first>-?\d{1,4})(?:-(?P<last>\d{1,4}))?")
_LIKE_A_HOOK_NAME = re.compile(r"[a-z][.\[]\d")


def _not_a_file(folder: Path) -> Path:
    if folder.is_file():
        raise InputError(f"{folder} cannot be used as a folder: it is a file")
    return folder


ModelName = Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)]
Adapter = Annotated[str | None, Option(help="A PEFT adapter: a hub name or a folder.", rich_help_panel=_MODEL)]
Dtype = Annotated[
    str | None, Option(help="float32 (the default on a CPU), bfloat16 (on a GPU) or float16.", rich_help_panel=_MODEL)
]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or auto. A GPU by default, if there is one.", rich_help_panel=_MODEL)
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that comes with the model.", rich_help_panel=_MODEL)
]
AllowPickle = Annotated[bool, Option("--allow-pickle", help="Read pickled weights.", rich_help_panel=_MODEL)]
Seed = Annotated[int, Option(help="Every random draw follows from it.")]
Out = Annotated[
    Path, Option(metavar="DIR", callback=_not_a_file, help="The run folder. The same command on it resumes.")
]
Column = Annotated[
    str | None,
    Option(help="The prompt's column, if it has an unusual name. Or by role: prompt=goal,reply=target,ignore=notes."),
]
Layers = Annotated[
    str | None, Option(metavar="1,5,9-12|all", help="Counted from 0, or hook names.", rich_help_panel="Sizes")
]
Layer = Annotated[int | None, Option(help="By default the direction's layer nearest two thirds of the depth.")]
Prompts = Annotated[Path, Option(metavar="FILE", help="A .txt, .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")]
System = Annotated[str | None, Option(help="A system prompt for every prompt.")]
BatteryName = Annotated[str, Option(metavar="NAME_OR_DIR", help="small, deep, or a folder with a battery.yaml.")]
RunDir = Annotated[Path, Argument(metavar="DIR", help="A run folder.", show_default=False)]


def layer_numbers(layers: str | None) -> Any:
    """Parse --layers into a list of numbers and hook names. None and "all" stay as they are."""
    if layers in (None, "all"):
        return layers
    numbers: list[int | str] = []
    for part in str(layers).replace(",", " ").split():
        match = _NUMBER_OR_RANGE.fullmatch(part)
        if not match and _LIKE_A_HOOK_NAME.search(part):
            named_point(part)  # This refuses a name that it does not know.
            numbers.append(part)
            continue
        span = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else ()
        if not span:
            raise InputError(f"--layers takes whole numbers and ranges such as 1,5,9-12, or all, not {layers!r}")
        numbers += span
    return numbers


def resolved(layers: Any, n_layers: int) -> Any:
    """Replace "all" with every layer of the model."""
    return range(n_layers) if layers == "all" else layers


def words(text: str | None) -> list[str] | None:
    """Split a flag's value at commas and spaces."""
    return None if text is None else text.replace(",", " ").split()


def names_a_function(named: str) -> bool:
    return named.rpartition(":")[0].endswith(".py")


def defined_in(named: str) -> Any:
    """Run the file of a FILE.py:NAME, and give the function or the judge that it defines under that name."""
    file, _, name = named.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{file}: no such file")
    definition = runpy.run_path(str(path)).get(name)
    if not (callable(definition) or isinstance(definition, Judge)):
        raise InputError(f"{file} defines no function or judge named {name!r}")
    return definition
