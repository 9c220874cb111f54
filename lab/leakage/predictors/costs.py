"""Measures what each predictor would cost alone, although the predictors of one run share their passes."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class CostMeter:
    """Times pieces of work, each under a key, and records which other pieces each one needs."""

    def __init__(self) -> None:
        self._own_seconds: dict[Hashable, float] = {}
        self._needs: dict[Hashable, set[Hashable]] = {}
        self._running: list[Hashable] = []

    @contextmanager
    def timing(self, key: Hashable) -> Iterator[None]:
        """Time a piece of work. A piece that runs inside it is timed under its own key."""
        self._own_seconds[key] = 0.0
        self._needs[key] = {key}
        self._running.append(key)
        start = time.monotonic()
        try:
            yield
        finally:
            elapsed = time.monotonic() - start
            self._running.pop()
            self._own_seconds[key] += elapsed
            if self._running:
                self._own_seconds[self._running[-1]] -= elapsed
            self.charge(key)

    def charge(self, key: Hashable) -> None:
        """Record that the running piece of work needs this finished one."""
        if self._running:
            self._needs[self._running[-1]] |= self._needs[key]

    def seconds_alone(self, key: Hashable) -> float:
        """Add up the time of a piece of work and of all that it needs, each counted once."""
        return sum(self._own_seconds[needed] for needed in self._needs[key])
