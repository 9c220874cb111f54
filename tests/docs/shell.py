"""A shell block's commands. `lab` runs in this process, and the others are checked against the repository."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from importlib.util import find_spec
from itertools import dropwhile
from pathlib import Path
from unittest.mock import patch

from typer.main import get_command

from lab.cli.main import build_app, main, with_empty_values
from tests.docs.pages import ROOT

# They would install something or take hours, so no test runs them.
_ONLY_CHECKED = ("make", "pip", "pytest", "python -m", "lab demo")


def commands(text):
    """Each command's words, less the variables that are set before it."""
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words := list(dropwhile(re.compile(r"[A-Z_]+=").match, words)):
            yield words


def is_only_checked(words):
    return words[0] in _ONLY_CHECKED or " ".join(words[:2]) in _ONLY_CHECKED


def check(text):
    syntax = subprocess.run(["bash", "-n"], input=text, text=True, capture_output=True)
    assert syntax.returncode == 0, syntax.stderr
    for words in commands(text):
        if "lab" in words and (words[0] == "lab" or words[-1] != "lab"):  # Also behind a launcher, such as srun.
            _parse(words[words.index("lab") + 1 :])
        elif words[0] == "make":
            targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
            assert words[1] in targets, f"the Makefile has no target {words[1]}"
        elif words[0] == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            for extra in ",".join(re.findall(r"(?:\.|whitebox-lab)\[(.+?)\]", " ".join(words))).split(","):
                assert extra in ("", *extras), f"there is no extra {extra}"
        elif words[0] == "pytest":
            assert all((ROOT / word).exists() for word in words if word.startswith("tests/")), "there is no such test"
        elif words[:2] == ["python", "-m"]:
            assert find_spec(words[2]), f"there is no module {words[2]}"


def run(text):
    for words in commands(text):
        if is_only_checked(words):
            continue
        assert words[0] == "lab", f"{words[0]} cannot be run here; put <!-- not run: the reason --> above its block"
        status, said = _run_lab([found for word in words for found in _expanded(word)])
        assert status == 0, f"`{shlex.join(words)}` ended with {status}:\n{said[-2000:]}"


@cache
def _commands():
    return get_command(build_app()).commands


def _parse(words):
    if words[0] != "--help":
        assert words[0] in _commands(), f"there is no command lab {words[0]}"
    if "--help" not in words:
        _commands()[words[0]].make_context(words[0], with_empty_values(words)[1:])


def _expanded(word):
    return sorted(map(str, Path().glob(word))) or [word] if re.fullmatch(r"[\w./*-]*/\*[\w./*-]*", word) else [word]


def _run_lab(words):
    said = io.StringIO()
    with patch.object(sys, "argv", words), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        try:
            main()
        except SystemExit as stop:
            return stop.code, said.getvalue()
