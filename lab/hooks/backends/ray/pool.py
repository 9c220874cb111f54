"""Hands tasks to whichever worker is free. A lost worker is replaced, and its task goes to the next free one."""

import logging
import math
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from lab.errors import InputError, first_line
from lab.hooks.backends.ray.placement import Placement
from lab.hooks.backends.ray.reservation import Reservation
from lab.hooks.backends.ray.shipping import packed
from lab.runs.manifest import library_versions

T = TypeVar("T")
_TRIES, _CPU_WORKERS_A_MACHINE = 3, 2
_SECONDS_IN_SILENCE, _SECONDS_TO_START = 60, 1800
log = logging.getLogger(__name__)


class _Worker:
    def __init__(self, threads: int, libraries: dict[str, str]) -> None:
        torch.set_num_threads(threads)
        self._wanted = libraries

    def prepare(self, models: bytes) -> None:
        for name, own in library_versions().items():
            # After the plus sign comes the build, as in 2.13.0+cpu. A machine with no GPU may have another one.
            if own.partition("+")[0] != self._wanted[name].partition("+")[0]:
                raise InputError(f"a worker has {name} {own}, and this process has {self._wanted[name]}")
        pickle.loads(models)

    def run(self, task: bytes) -> bytes:
        return packed(pickle.loads(task)())


class Pool:
    def __init__(self, ray: Any, workers: int | None) -> None:
        self._ray = ray
        self._workers = workers
        self.size = 0
        self._placement: Placement | None = None
        self._reservation: Reservation | None = None
        self._models = packed([])
        self._free: list[Any] = []
        self._busy: dict[Any, tuple[Any, object]] = {}
        """By the answer that is awaited: the worker, and its task, which is None while it loads."""
        self._failed_starts = 0

    def prepare(self, models: Sequence[Any], placement: Placement) -> None:
        """Return once every worker holds the models. The workers start anew if their placement has changed."""
        if placement != self._placement:
            self._rearrange(placement)
        self._settled()
        wanted = packed(models, gpus=self._gpus_each)
        free = self._free
        self._free = []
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
        checked: set[Any] = set()
        while left:
            while waiting and self._free:
                task, worker = packed(tasks[waiting[0]], checked, self._gpus_each), self._free.pop()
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
        if self._reservation is not None:
            self._reservation.release()
        self._placement = None

    def _rearrange(self, placement: Placement) -> None:
        self.close()
        self._gpus_each = placement.gpus_per_worker
        self._reservation = Reservation(self._ray, placement.reserved_gpus)
        self.size, self._threads = _sized(self._reservation.machines, self._workers, placement)
        cores = 0 if self._gpus_each else self._threads
        self._actor = self._ray.remote(num_gpus=self._gpus_each, num_cpus=cores)(_Worker)
        self._placement = placement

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
        done, _ = self._ray.wait(list(self._busy), timeout=None if working else _SECONDS_IN_SILENCE)
        if not done:
            log.warning("Waiting for %d workers, which are loading or find the cluster in use.", len(self._busy))
            done, _ = self._ray.wait(list(self._busy), timeout=_SECONDS_TO_START)
        if not done:
            raise InputError(f"a worker has not started in {_SECONDS_TO_START // 60} minutes; try fewer workers")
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
            raise InputError(
                "workers end as they start: each needs the same version of whitebox-lab, and room for the model"
            ) from error
        log.warning("A worker was lost. Its work is repeated, and another is starting.")
        # Idle workers may have been lost with it, and a task must not use up its tries on them.
        others, self._free = [*self._free, self._new()], []
        self._busy |= {other.prepare.remote(self._models): (other, None) for other in others}


def _sized(machines: Sequence[dict[str, float]], workers: int | None, placement: Placement) -> tuple[int, int]:
    """How many workers, and how many threads for each."""
    gpus_each = placement.gpus_per_worker
    cores = [int(own["CPU"]) for own in machines if own.get("CPU") and own.get("GPU", 0) >= gpus_each]
    if gpus_each:
        room = usual = sum(int(own.get("GPU", 0)) // gpus_each for own in machines)
    else:
        room, usual = sum(cores), sum(min(own, _CPU_WORKERS_A_MACHINE) for own in cores)
    if not room or (size := workers or usual) > room:
        raise InputError(_no_room(room, placement))
    threads = min(cores, default=1) // math.ceil(size / max(len(cores), 1))
    return size, max(threads, 1)


def _no_room(room: int, placement: Placement) -> str:
    if not placement.gpus_per_worker:
        return f"the cluster's cores have room for {room} workers"
    message = f"the cluster's GPUs have room for {room} workers at {placement.gpus_per_worker} for each"
    if placement.reserved_gpus:
        message += (
            f", since this process keeps {len(placement.reserved_gpus)} for its own copy of the model. To give the "
            f"workers every GPU, add --device cpu --dtype bfloat16 --gpus-per-worker {placement.gpus_per_worker}"
        )
    return message
