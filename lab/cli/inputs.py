"""Tells the user what a command read from each file."""

from contextlib import AbstractContextManager
from pathlib import Path

from lab import data
from lab.files.reading import ReadSummary, listening
from lab.reports.console import say

_BUNDLED = Path(data.__file__).parent


def telling_what_is_read() -> AbstractContextManager[None]:
    told = set()  # A command may read one file twice.

    def tell(reading: ReadSummary) -> None:
        text = str(reading)
        if text not in told and not Path(reading.source).is_relative_to(_BUNDLED):
            told.add(text)
            say(text, stderr=True)

    return listening(tell)
