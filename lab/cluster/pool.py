"""Hands tasks to whichever worker is free. A lost worker is replaced, and its task goes to the next free one."""

import logging
import math
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from lab.cluster.shipping import packed
from lab.errors import InputError, first_line
from lab.runs.manifest import library_versions

T = TypeVar("T")
_TRIES, _CPU_WORKERS_A_MACHINE, _SECONDS_TO_START = 3, 2, 1800
log = logging.getLogger(__name__)


class _Worker:
    def __init__(self, threads: int, libraries: dict[str, str]) -> None:
        torch.set_num_threads(threads)
        self._wanted = libraries

    def prepare(self, models: bytes) -> None:
        for name, own in library_versions().items():
            if own != self._wanted[name]:
                raise InputError(f"a worker has {name} {own}, and this process has {self._wanted[name]}")
        pickle.loads(models)

    def run(self, task: bytes) -> bytes:
        return packed(pickle.loads(task)())


class Pool:
    def __init__(self, ray: Any, workers: int | None, gpus_each: int) -> None:
        self._ray = ray
        self.size, self._threads = _sized([n["Resources"] for n in ray.nodes() if n["Alive"]], workers, gpus_each)
        self._actor = ray.remote(num_gpus=gpus_each, num_cpus=0 if gpus_each else self._threads)(_Worker)
        self._models = packed([])
        self._free: list[Any] = []
        self._busy: dict[Any, tuple[Any, object]] = {}
        """By the answer that is awaited: the worker, and its task, which is None while it loads."""
        self._failed_starts = 0

    def prepare(self, models: Sequence[Any]) -> None:
        """Returns once every worker holds the models."""
        self._settled()
        wanted, free, self._free = packed(models), self._free, []
        for worker in free + [self._new() for _ in range(self.size - len(free))]:
            self._busy[worker.prepare.remote(wanted)] = worker, None
        for answer in self._settled():
            self._require_loaded(answer)
        self._models = wanted

    def map(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Each task's place and result, in the order in which they finish."""
        if not (self._free or self._busy):
            raise InputError("this model's workers have stopped; use it inside its `with lab.Cluster()` block")
        call, waiting, losses, left = object(), deque(range(len(tasks))), Counter[int](), len(tasks)
        while left:
            while waiting and self._free:
                task, worker = packed(tasks[waiting[0]]), self._free.pop()
                self._busy[worker.run.remote(task)] = worker, (call, waiting.popleft())
            held, answer = self._next()
            if held is None:
                self._require_loaded(answer)
            if not (isinstance(held, tuple) and held[0] is call):
                continue  # A worker has loaded, or has finished the task of a call that was given up.
            if isinstance(answer, bytes):
                left -= 1
                yield held[1], pickle.loads(answer)
            elif isinstance(answer, self._ray.exceptions.RayTaskError):
                raise answer.cause from answer
            else:
                losses[held[1]] += 1
                if losses[held[1]] == _TRIES:
                    raise InputError(f"one task ended {_TRIES} workers, perhaps for lack of memory; try fewer workers")
                waiting.appendleft(held[1])

    def close(self) -> None:
        for worker in self._free + [worker for worker, _ in self._busy.values()]:
            self._ray.kill(worker)
        self._free, self._busy = [], {}

    def _new(self) -> Any:
        return self._actor.remote(self._threads, library_versions())

    def _settled(self) -> list[Any]:
        answers = []
        while self._busy:
            answers.append(self._next()[1])
        return answers

    def _require_loaded(self, answer: Any) -> None:
        if isinstance(answer, self._ray.exceptions.RayTaskError):
            raise InputError(f"a worker cannot load the model: {first_line(answer.cause)}") from answer

    def _next(self) -> tuple[object, Any]:
        """What the next worker to answer held, and its answer, which may be an error."""
        errors, working = self._ray.exceptions, any(held for _, held in self._busy.values())
        done, _ = self._ray.wait(list(self._busy), timeout=None if working else _SECONDS_TO_START)
        if not done:
            raise InputError(f"a worker has not started in {_SECONDS_TO_START // 60} minutes; is the cluster in use?")
        worker, held = self._busy.pop(done[0])
        try:
            answer = self._ray.get(done[0])
        except errors.RayTaskError as error:
            answer = error
        except errors.RayError as error:
            self._replace(worker, error, was_loading=held is None)
            return held, error
        self._free.append(worker)
        if held is None:
            self._failed_starts = 0
        return held, answer

    def _replace(self, worker: Any, error: Exception, was_loading: bool) -> None:
        self._ray.kill(worker)
        self._failed_starts += was_loading
        if self._failed_starts >= _TRIES * self.size:
            raise InputError("workers end as they start: each needs whitebox-lab, and room for the model") from error
        log.warning("A worker was lost. Its work is repeated, and another is starting.")
        worker = self._new()
        self._busy[worker.prepare.remote(self._models)] = worker, None


def _sized(machines: Sequence[dict[str, float]], workers: int | None, gpus_each: int) -> tuple[int, int]:
    """How many workers, and how many threads for each."""
    cores = [int(own["CPU"]) for own in machines if own.get("CPU") and own.get("GPU", 0) >= gpus_each]
    if gpus_each:
        room = usual = sum(int(own.get("GPU", 0)) // gpus_each for own in machines)
    else:
        room, usual = sum(cores), sum(min(own, _CPU_WORKERS_A_MACHINE) for own in cores)
    if not room or (size := workers or usual) > room:
        raise InputError(f"the cluster's {'GPUs' if gpus_each else 'cores'} have room for {room} workers")
    threads = min(cores, default=1) // math.ceil(size / max(len(cores), 1))
    return size, max(threads, 1)
