"""A cache of paid verdicts. Its keys are hashes, so it holds neither prompts nor replies."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from lab.errors import InputError
from lab.judges.verdicts import Verdict
from lab.runs.folder import make_folder

FORMAT_VERSION = 1
# Several runs may share one cache, so a process waits this long for another's write.
_LOCK_TIMEOUT_SECONDS = 60


def cache_key(judge: str, prompt: str) -> str:
    return hashlib.sha256(json.dumps([judge, prompt]).encode()).hexdigest()


class VerdictCache:
    """Stores verdicts in an SQLite file, or in memory if there is no path.

    An entry that has a `batch` is pending: its request was sent in that batch, and the verdict has not come back yet.
    """

    def __init__(self, path: str | Path | None) -> None:
        if path is not None:
            path = Path(path).expanduser()
            make_folder(path.parent)
        try:
            self._database = sqlite3.connect(path or ":memory:", timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}; upgrade whitebox-lab to open it")
            self._database.executescript(
                "CREATE TABLE IF NOT EXISTS verdicts (key TEXT PRIMARY KEY, score REAL, reason TEXT, batch TEXT);"
                f"PRAGMA user_version = {FORMAT_VERSION}"
            )
        except sqlite3.Error as error:
            raise InputError(f"{path} cannot be used as a cache of verdicts: {error}") from None

    def get(self, key: str) -> Verdict | None:
        query = "SELECT score, reason FROM verdicts WHERE key = ? AND batch IS NULL"
        entry = self._database.execute(query, [key]).fetchone()
        return None if entry is None else Verdict(*entry)

    def put(self, verdicts: Iterable[tuple[str, Verdict]]) -> None:
        entries = [(key, verdict.score, verdict.reason) for key, verdict in verdicts]
        with self._database:
            self._database.executemany("REPLACE INTO verdicts VALUES (?, ?, ?, NULL)", entries)

    def drop(self, keys: Iterable[str]) -> None:
        with self._database:
            self._database.executemany("DELETE FROM verdicts WHERE key = ?", [(key,) for key in keys])

    def pending_batch(self, key: str) -> str | None:
        """Give the id of the batch in which this key's request is pending, if there is one."""
        entry = self._database.execute("SELECT batch FROM verdicts WHERE key = ?", [key]).fetchone()
        return None if entry is None else entry[0]

    def mark_pending(self, keys: Iterable[str], batch_id: str) -> None:
        entries = [(key, batch_id) for key in keys]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO verdicts VALUES (?, NULL, NULL, ?)", entries)

    def drop_pending(self, batch_id: str) -> None:
        with self._database:
            self._database.execute("DELETE FROM verdicts WHERE batch = ?", [batch_id])
