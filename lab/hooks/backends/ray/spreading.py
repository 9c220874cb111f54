"""`lab.Cluster`: a model whose rows run on Ray workers."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from torch import Tensor

from lab.errors import InputError
from lab.hooks.backends.ray.connection import connected
from lab.hooks.backends.ray.placement import plan_placement
from lab.hooks.backends.ray.pool import Pool
from lab.hooks.backends.ray.shares import shares
from lab.hooks.backends.ray.shipping import require_loadable
from lab.hooks.checks import whole
from lab.hooks.engine.local import Engine, Reply
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Row
from lab.hooks.meter import Meter
from lab.hooks.model import Model, require_model

T = TypeVar("T")


class Cluster:
    """Ray workers, for the length of a `with` block. Each loads a model once."""

    def __init__(
        self, address: str | None = None, workers: int | None = None, gpus_per_worker: int | None = None
    ) -> None:
        """Describe a cluster. Nothing starts until the `with` block.

        Args:
            address: A running cluster's address, or "auto". The default is RAY_ADDRESS, or else a new cluster on
                this machine.
            workers: How many workers to start. The default is as many as the GPUs have room for, apart from the GPU
                that this process uses, or else two for each machine.
            gpus_per_worker: The default is as many GPUs as the model's weights need. With 0, the workers use CPUs.
        """
        self._address = address
        self._workers = None if workers is None else whole(workers, "workers", least=1)
        self._gpus_per_worker = None if gpus_per_worker is None else whole(gpus_per_worker, "gpus_per_worker", least=0)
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
            self._pool = Pool(self._ray, self._workers)
            self._closing.callback(self._pool.close)
        models = [*self._models, model]
        cluster_has_gpus = "GPU" in self._ray.cluster_resources()
        self._pool.prepare(models, plan_placement(models, cluster_has_gpus, self._gpus_per_worker))
        self._models = models
        spread = copy.copy(model)
        spread._engine = _SpreadEngine(model, self._pool)
        return spread


class _SpreadEngine(Engine):
    """Gradients and whole distributions are too large to send, so those passes stay with this process's copy."""

    def __init__(self, model: Model, pool: Pool) -> None:
        vars(self).update(vars(model._engine))
        self._model = model
        self._pool = pool
        self.on_remote_work = []

    @property
    def workers(self) -> int:  # type: ignore[override]
        """The number falls if a second model makes each worker take more GPUs."""
        return self._pool.size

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

    def logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        return self._shared_out(Engine.logits, rows, 0, read, vocabulary)

    def _shared_out(self, call: Callable[..., list[T]], rows: Sequence[Row], new_tokens: int, *rest: Any) -> list[T]:
        # A user's function may keep what it sees, which it could not do from another process.
        has_function = any(name in ("Apply", "ApplyLogits") for row in rows for name in row.edit_names)
        # The workers have made no room for a model that an edit brings along.
        has_other_model = any(reference is not None for row in rows for reference in row.references)
        if has_function or has_other_model:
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
