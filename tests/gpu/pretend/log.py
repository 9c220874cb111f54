"""What happened on the pretend GPUs, and at which line of the project."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_ROOT = f"{Path(__file__).parents[3]}/"
_PROJECT = tuple(f"{_ROOT}{folder}/" for folder in ("lab", "tests", "experiments"))
_PLUMBING = (str(Path(__file__).parent), f"{Path(torch.__file__).parent}/")


@dataclass
class Log:
    faults: Counter[str] = field(default_factory=Counter)
    """What CUDA would have refused, by line. A fault stays here even if the caller catches its exception."""
    gpus_used: set[str] = field(default_factory=set)
    """The GPUs on which a matrix product ran."""
    copies: Counter[str] = field(default_factory=Counter)
    """Copies from one device to another, by line."""
    syncs: Counter[str] = field(default_factory=Counter)
    """The times that the host would have waited for a GPU, by line."""
    launches: Counter[str] = field(default_factory=Counter)
    """Operators that would have launched a kernel on a GPU, by name. One of them may launch several."""
    attention: Counter[str] = field(default_factory=Counter)
    """Calls of each attention kernel: "varlen flash", and SDPA's "cudnn", "flash", "efficient" and "math"."""

    def refuse(self, message, kind=RuntimeError):
        self.faults[f"{_calling_line()}: {message}"] += 1
        raise kind(message)

    @contextmanager
    def as_one_launch(self, name):
        """Count the block's operators as one fused kernel."""
        launches = self.launches
        self.launches = Counter()
        try:
            yield
        finally:
            self.launches = launches
            launches[name] += 1

    def count_copy(self):
        self.copies[_calling_line()] += 1

    def count_sync(self):
        self.syncs[_calling_line()] += 1


def _calling_line():
    """The project's innermost line on the stack, and the line of any library that it called."""
    library_line = None
    frame = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_PLUMBING):
            line = f"{file.rpartition('site-packages/')[2].removeprefix(_ROOT)}:{frame.f_lineno}"
            if file.startswith(_PROJECT):
                return f"{line} (in {library_line})" if library_line else line
            library_line = library_line or line
        frame = frame.f_back
    return library_line
