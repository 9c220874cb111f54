"""A user's file as text of bounded size. It is UTF-8, with any line ends, and perhaps gzipped."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lab.errors import InputError

MAX_BYTES = 100_000_000
_PIECE_SIZE = 2**20  # A gzipped file is read in pieces, because its size on disk does not bound its text.
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Put the file's name before any error in reading it."""
    try:
        yield
    except (InputError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def check_size(size: int, most: int | None = None) -> None:
    limit = most or MAX_BYTES
    if size > limit:
        raise InputError(f"holds more than {limit // 10**6:,} MB of data")


def find_lone_surrogate(text: str) -> re.Match[str] | None:
    return None if text.isascii() else _LONE_SURROGATE.search(text)


def read_text(file: Path, most_bytes: int | None = None) -> str:
    limit = most_bytes or MAX_BYTES
    pieces = []
    size = 0
    with _open(file, limit) as stream:
        for piece in iter(lambda: stream.read(_PIECE_SIZE), ""):
            size += len(piece)
            check_size(size, limit)
            pieces.append(piece)
    return _checked("".join(pieces), 1)


def each_line(file: Path, most_bytes: int | None = None) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers. The file need not fit in memory."""
    limit = most_bytes or MAX_BYTES
    size = 0
    with _open(file, limit) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(limit + 1), ""), start=1):
            size += len(line)
            check_size(size, limit)
            # Files that were joined end to end have a byte-order mark where each began.
            text = line.removeprefix("\ufeff").strip()
            if text:
                yield number, _checked(text, number)


def _open(file: Path, limit: int) -> TextIO:
    check_size(file.stat().st_size, limit)
    open_file = gzip.open if file.suffix.lower() == ".gz" else open
    # A byte that is not UTF-8 becomes a lone surrogate, so that its line can be named.
    return open_file(file, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _checked(text: str, first_line: int) -> str:
    """Refuse text that was not UTF-8, and name the line where that shows."""
    surrogate = find_lone_surrogate(text)
    if surrogate:
        position = surrogate.start()
        cause = "not UTF-8 text"
    elif "\0" in text:
        position = text.index("\0")
        cause = "NUL bytes, as in UTF-16 or a binary file"
    else:
        return text
    line = first_line + text.count("\n", 0, position)
    raise InputError(f"line {line}: {cause}; save the file as UTF-8")
