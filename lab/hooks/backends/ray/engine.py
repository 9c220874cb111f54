"""The engine of a model that is spread over Ray workers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TypeVar

from torch import Tensor

from lab.hooks.backends.ray.pool import Pool
from lab.hooks.backends.ray.shares import shares
from lab.hooks.engine.gradients.passes import GradientPasses
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine, RawReply
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Row
from lab.hooks.meter import Meter
from lab.hooks.model import Model

T = TypeVar("T")
LocalCall = Callable[[LocalEngine, Sequence[Row]], list[T]]
"""A method of the local engine, with every argument given except the engine and the rows."""


class RayEngine(Engine):
    """Gives each worker a share of a call's rows, which the worker runs on a local engine of its own."""

    backend = "lab"

    def __init__(self, model: Model, pool: Pool) -> None:
        self._model = model
        self._pool = pool
        self.on_remote_work = []

    @property
    def local(self) -> LocalEngine:
        return self._model._engine.local

    @property
    def gradients(self) -> GradientPasses:
        return self.local.gradients

    @property
    def workers(self) -> int:
        """The number of workers, which falls if a second model makes each worker take more GPUs."""
        return self._pool.size

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        return self._pool.map(tasks)

    def capture(self, rows: Sequence[Row], read: Read) -> list[dict[int, Tensor]]:
        return self._run_on_workers(partial(LocalEngine.capture, read=read), rows)

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[RawReply]:
        call = partial(LocalEngine.generate, new_tokens=new_tokens, stop_ids=stop_ids, read=read)
        return self._run_on_workers(call, rows, new_tokens)

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._run_on_workers(LocalEngine.logprobs, rows)

    def logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        return self._run_on_workers(partial(LocalEngine.logits, read=read, vocabulary=vocabulary), rows)

    def _run_on_workers(self, call: LocalCall[T], rows: Sequence[Row], new_tokens: int = 0) -> list[T]:
        if any(map(_must_run_here, rows)):
            return call(self.local, rows)
        indices_by_share = shares(rows, self.workers, new_tokens)
        tasks = []
        for indices in indices_by_share:
            tasks.append(partial(_run_share, self._model, call, [rows[index] for index in indices]))

        results: dict[int, T] = {}
        for share, (share_results, n_tokens) in self._pool.map(tasks):
            results.update(zip(indices_by_share[share], share_results, strict=True))
            for listener in self.on_remote_work:
                listener(n_tokens)
        return [results[index] for index in range(len(rows))]


def _must_run_here(row: Row) -> bool:
    # A user's function may keep what it sees, which it could not do from another process.
    has_function = any(name in ("Apply", "ApplyLogits") for name in row.edit_names)
    # The workers have made no room for a model that an edit brings along.
    has_other_model = any(reference is not None for reference in row.references)
    return has_function or has_other_model


def _run_share(model: Model, call: LocalCall[T], rows: Sequence[Row]) -> tuple[list[T], float]:
    """Run rows on a worker, and count the tokens that went through its model."""
    meter = Meter()
    with meter.watching(model):
        results = call(model._engine.local, rows)
    return results, meter.tokens
