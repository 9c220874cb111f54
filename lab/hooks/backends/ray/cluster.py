"""`lab.Cluster`: a model whose rows run on Ray workers."""

import copy
from contextlib import ExitStack
from typing import Any, Self

from lab.errors import InputError
from lab.hooks.backends.ray.connection import connected
from lab.hooks.backends.ray.engine import RayEngine
from lab.hooks.backends.ray.placement import plan_placement
from lab.hooks.backends.ray.pool import Pool
from lab.hooks.backends.ray.shipping import require_loadable
from lab.hooks.checks import whole
from lab.hooks.model import Model, require_model


class Cluster:
    """Start Ray workers for the length of a `with` block. Each worker loads its own copy of a model.

    Entering the block joins or starts Ray. The workers start at the first call of `spread`.

    Args:
        address: A running cluster's address, or "auto". The default is RAY_ADDRESS, or else a new cluster on this
            machine.
        workers: How many workers to start. The default is as many as the GPUs have room for, apart from the GPU that
            this process uses, or else two for each machine.
        gpus_per_worker: The default is as many GPUs as the model's weights need. With 0, the workers use CPUs.

    Example:
        with lab.Cluster(workers=2) as cluster:
            replies = cluster.spread(model).generate(prompts)
    """

    def __init__(
        self, address: str | None = None, workers: int | None = None, gpus_per_worker: int | None = None
    ) -> None:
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
        self._ray = None
        self._pool = None
        self._models = []
        self._closing.close()

    def spread(self, model: Model) -> Model:
        """Have every worker load a model, and give a version of it whose work the workers do.

        Args:
            model: A model from `lab.load`, unchanged since. It stays as it is, and still runs in this process.

        Returns:
            A model for any study or call. It works until the cluster's `with` block ends.

        Example:
            with lab.Cluster() as cluster:
                activations = cluster.spread(model).capture(prompts, layers=[12])
        """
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
        spread._engine = RayEngine(model, self._pool)
        return spread
