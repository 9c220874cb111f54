"""Holds docs/formats.md against the run folders that the examples made."""

import json
import re

from tests.docs.pages import ROOT

PAGE = ROOT / "docs/formats.md"
_PLACEHOLDERS = {"NNNNN": r"\d{5}", "N": r"\d+", "LABEL": r".+"}


def undocumented(folder):
    """The kinds of run under `folder`, and the files in them, that the page does not name."""
    names = {name.split("/")[0] for name in re.findall(r"`([^`\n]+)`", PAGE.read_text())}
    named = re.compile("|".join(map(_pattern, names)))
    found = set()
    for manifest in folder.rglob("run.json"):
        if (manifest.parent / ".lock").exists():  # Not a copy that was given as an input.
            found.add(json.loads(manifest.read_text())["kind"])
            found.update(file.name for file in manifest.parent.glob("[!.]*"))
    return sorted(name for name in found if not named.fullmatch(name))


def _pattern(name):
    return re.sub(r"NNNNN|LABEL|\bN\b", lambda found: _PLACEHOLDERS[found[0]], re.escape(name))
