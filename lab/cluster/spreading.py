"""`lab.Cluster`: a model whose rows run on Ray workers."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from torch import Tensor

from lab.cluster.connection import connected
from lab.cluster.pool import Pool
from lab.cluster.shares import shares
from lab.cluster.shipping import require_loadable
from lab.errors import InputError
from lab.hooks.checks import whole
from lab.hooks.engine import Engine, Reply
from lab.hooks.meter import Meter
from lab.hooks.model import Model, require_model
from lab.hooks.reads import Read
from lab.hooks.rows import Row

T = TypeVar("T")


class Cluster:
    """Ray workers, for the length of a `with` block. Each loads a model once."""

    def __init__(self, address: str | None = None, workers: int | None = None) -> None:
        """`address` is a running cluster's, or "auto". Without it, RAY_ADDRESS or a new cluster on this machine.

        By default there are as many `workers` as the GPUs have room for, or else two a machine.
        """
        self._address, self._workers = address, None if workers is None else whole(workers, "workers", least=1)
        self._ray: Any = None
        self._pool: Pool | None = None
        self._models: list[Model] = []

    def __enter__(self) -> Self:
        self._closing = ExitStack()
        self._ray = self._closing.enter_context(connected(self._address))
        return self

    def __exit__(self, *_: object) -> None:
        self._ray, self._pool, self._models = None, None, []
        self._closing.close()

    def spread(self, model: Model) -> Model:
        """The same model, for any study or call, with its work done by the workers. `model` itself stays as it is."""
        if self._ray is None:
            raise InputError("a cluster works inside a block: `with lab.Cluster() as cluster:`")
        require_loadable(require_model(model))
        if self._pool is None:
            gpus = {weight.device for weight in model.hf_model.parameters() if weight.is_cuda}
            self._pool = Pool(self._ray, self._workers, len(gpus))
            self._closing.callback(self._pool.close)
        self._pool.prepare([*self._models, model])
        self._models.append(model)
        spread = copy.copy(model)
        spread._engine = _SpreadEngine(model, self._pool)
        return spread


class _SpreadEngine(Engine):
    """Gradients and whole distributions are too large to send, so those passes stay with this process's copy."""

    def __init__(self, model: Model, pool: Pool) -> None:
        vars(self).update(vars(model._engine))
        self._model, self._pool, self.workers, self.on_remote_work = model, pool, pool.size, []

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        return self._pool.map(tasks)

    def capture(self, rows: Sequence[Row], read: Read) -> list[dict[int, Tensor]]:
        return self._shared_out(Engine.capture, rows, 0, read)

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[Reply]:
        return self._shared_out(Engine.generate, rows, new_tokens, new_tokens, stop_ids, read)

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._shared_out(Engine.logprobs, rows, 0)

    def next_logits(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._shared_out(Engine.next_logits, rows, 0)

    def _shared_out(self, call: Callable[..., list[T]], rows: Sequence[Row], new_tokens: int, *rest: Any) -> list[T]:
        # A user's function may keep what it sees, which it could not do from another process.
        if any(name == "Apply" for row in rows for name in row.edit_names):
            return call(self, rows, *rest)
        parts, results = shares(rows, self.workers, new_tokens), dict[int, T]()
        tasks = [partial(_metered, self._model, call, [rows[place] for place in part], *rest) for part in parts]
        for number, (found, tokens) in self._pool.map(tasks):
            results.update(zip(parts[number], found, strict=True))
            for count in self.on_remote_work:
                count(tokens)
        return [results[place] for place in range(len(rows))]


def _metered(model: Model, call: Callable[..., list[T]], *arguments: Any) -> tuple[list[T], float]:
    with (meter := Meter()).watching(model):
        return call(model._engine, *arguments), meter.tokens
