"""Keeps Ray from giving a worker the GPUs that this process uses. Ray counts none of a driver's GPUs as taken."""

import logging
import socket
from collections.abc import Collection
from typing import Any

from lab.errors import import_extra

# After this long without a GPU, we assume that another job has it.
_MAX_SECONDS_PER_GPU = 60
log = logging.getLogger(__name__)


class _Holder:
    """An actor that does nothing but hold one GPU in Ray's books."""

    def gpu(self) -> str:
        return str(import_extra("ray", "ray").get_gpu_ids()[0])


class Reservation:
    """Holds some of this machine's GPUs in Ray's books, until `release`."""

    def __init__(self, ray: Any, gpus: Collection[str]) -> None:
        """Reserve these GPUs of this machine, as far as Ray manages them."""
        self._ray = ray
        self._holders: list[Any] = []
        self.machines: list[dict[str, float]] = []
        """The resources of each of the cluster's machines that are left for workers."""
        for node in ray.nodes():
            if not node["Alive"]:
                continue
            resources = dict(node["Resources"])
            if resources.get("GPU") and node["NodeManagerHostname"] == socket.gethostname():
                resources["GPU"] -= self._hold(gpus, node["NodeID"], int(resources["GPU"]))
            self.machines.append(resources)

    def release(self) -> None:
        for holder in self._holders:
            self._ray.kill(holder)
        self._holders = []

    def _hold(self, gpus: Collection[str], node_id: str, gpus_on_node: int) -> int:
        """Return how many of the node's GPUs the workers cannot have.

        Ray cannot be asked for one GPU by name, so we take GPUs until we have ours, and give the others back.
        """
        actor = self._ray.remote(num_gpus=1, num_cpus=0, label_selector={"ray.io/node-id": node_id})(_Holder)
        missing = set(gpus)
        surplus = []
        try:
            for _ in range(gpus_on_node):
                if not missing:
                    break
                surplus.append(actor.remote())
                gpu = self._ray.get(surplus[-1].gpu.remote(), timeout=_MAX_SECONDS_PER_GPU)
                if gpu in missing:
                    missing.remove(gpu)
                    self._holders.append(surplus.pop())
        except self._ray.exceptions.GetTimeoutError:
            log.warning("Another Ray job holds GPU %s, which this process uses too.", min(missing))
            return len(gpus)
        finally:
            for holder in surplus:
                self._ray.kill(holder)
        return len(gpus) - len(missing)
