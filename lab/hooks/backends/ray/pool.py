"""Hands tasks to whichever worker is free. A lost worker is replaced, and its task goes to the next free one."""

import logging
import math
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from lab.errors import InputError, first_line
from lab.hooks.backends.ray.placement import Placement
from lab.hooks.backends.ray.reservation import Reservation
from lab.hooks.backends.ray.shipping import packed
from lab.runs.manifest import library_versions

T = TypeVar("T")
# One lost worker may be bad luck. A task that ends this many is at fault itself.
_TRIES = 3
# Each worker holds a copy of the model, so by default a machine without GPUs gets only a few.
_CPU_WORKERS_PER_MACHINE = 2
# After this long with no worker ready, we say what we are waiting for.
_SECONDS_BEFORE_WARNING = 60
# A worker may have to download a large model first.
_SECONDS_TO_START = 1800
log = logging.getLogger(__name__)


class _Worker:
    """The Ray actor. It gets and returns bytes from `packed`, so that Ray's own pickler never meets a model."""

    def __init__(self, threads: int, libraries: dict[str, str]) -> None:
        torch.set_num_threads(threads)
        self._driver_versions = libraries

    def prepare(self, models: bytes) -> None:
        for name, version in library_versions().items():
            driver_version = self._driver_versions[name]
            # After the plus sign comes the build, as in 2.13.0+cpu. A machine with no GPU may have another one.
            if version.partition("+")[0] != driver_version.partition("+")[0]:
                raise InputError(f"a worker has {name} {version}, and this process has {driver_version}")
        pickle.loads(models)  # Unpickling a model loads it, and keeps it for later tasks.

    def run(self, task: bytes) -> bytes:
        function = pickle.loads(task)
        return packed(function())


class _Task(NamedTuple):
    call: object
    """Identifies the call of `Pool.map` that the task belongs to."""
    number: int


class _Assignment(NamedTuple):
    worker: Any
    task: _Task | None
    """None while the worker loads the models."""


class Pool:
    """The workers of one cluster."""

    def __init__(self, ray: Any, workers: int | None) -> None:
        self._ray = ray
        self._requested_workers = workers
        self.size = 0
        self._placement: Placement | None = None
        self._reservation: Reservation | None = None
        self._packed_models = packed([])
        self._free: list[Any] = []
        self._busy: dict[Any, _Assignment] = {}
        """What each busy worker is doing, by Ray's reference to its answer."""
        self._failed_starts = 0

    def prepare(self, models: Sequence[Any], placement: Placement) -> None:
        """Return once every worker holds the models. The workers start anew if their placement has changed."""
        if placement != self._placement:
            self._rearrange(placement)
        self._wait_for_all()
        packed_models = packed(models, gpus=self._gpus_per_worker)
        self._free += [self._new_worker() for _ in range(self.size - len(self._free))]
        self._load_on_free_workers(packed_models)
        for answer in self._wait_for_all():
            self._require_loaded(answer)
        self._packed_models = packed_models

    def map(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Run the tasks, and yield each one's index and result in the order in which they finish."""
        if not (self._free or self._busy):
            raise InputError("this model's workers have stopped; use it inside its `with lab.Cluster()` block")
        this_call = object()
        waiting = deque(range(len(tasks)))
        workers_lost: Counter[int] = Counter()
        checked_models: set[Any] = set()
        n_unfinished = len(tasks)
        while n_unfinished:
            while waiting and self._free:
                number = waiting.popleft()
                packed_task = packed(tasks[number], checked_models, self._gpus_per_worker)
                worker = self._free.pop()
                self._busy[worker.run.remote(packed_task)] = _Assignment(worker, _Task(this_call, number))

            task, answer = self._next_answer()
            if task is None:
                self._require_loaded(answer)
            elif task.call is not this_call:
                continue  # The task belongs to a call that was given up.
            elif isinstance(answer, bytes):
                n_unfinished -= 1
                yield task.number, pickle.loads(answer)
            elif isinstance(answer, self._ray.exceptions.RayTaskError):
                raise answer.cause from answer
            else:
                workers_lost[task.number] += 1
                if workers_lost[task.number] == _TRIES:
                    raise InputError(f"one task ended {_TRIES} workers, perhaps for lack of memory; try fewer workers")
                waiting.appendleft(task.number)

    def close(self) -> None:
        """End every worker, and give back the reserved GPUs."""
        busy_workers = [assignment.worker for assignment in self._busy.values()]
        for worker in self._free + busy_workers:
            self._ray.kill(worker)
        self._free = []
        self._busy = {}
        if self._reservation is not None:
            self._reservation.release()
        self._placement = None

    def _rearrange(self, placement: Placement) -> None:
        self.close()
        self._gpus_per_worker = placement.gpus_per_worker
        self._reservation = Reservation(self._ray, placement.reserved_gpus)
        self.size, self._threads = _workers_and_threads(self._reservation.machines, self._requested_workers, placement)
        cores = 0 if self._gpus_per_worker else self._threads
        self._actor_class = self._ray.remote(num_gpus=self._gpus_per_worker, num_cpus=cores)(_Worker)
        self._placement = placement

    def _new_worker(self) -> Any:
        return self._actor_class.remote(self._threads, library_versions())

    def _load_on_free_workers(self, packed_models: bytes) -> None:
        for worker in self._free:
            self._busy[worker.prepare.remote(packed_models)] = _Assignment(worker, task=None)
        self._free = []

    def _wait_for_all(self) -> list[Any]:
        answers = []
        while self._busy:
            _, answer = self._next_answer()
            answers.append(answer)
        return answers

    def _require_loaded(self, answer: Any) -> None:
        if isinstance(answer, self._ray.exceptions.RayTaskError):
            raise InputError(f"a worker cannot load the model: {first_line(answer.cause)}") from answer

    def _next_answer(self) -> tuple[_Task | None, Any]:
        """Wait for any worker, and give its task and its answer.

        The answer is a RayTaskError if the task raised an error, and another RayError if the worker was lost.
        """
        reference = self._wait_for_any()
        worker, task = self._busy.pop(reference)
        try:
            answer = self._ray.get(reference)
        except self._ray.exceptions.RayTaskError as error:
            answer = error
        except self._ray.exceptions.RayError as error:
            self._replace(worker, error, was_loading=task is None)
            return task, error
        self._free.append(worker)
        if task is None:
            self._failed_starts = 0
        return task, answer

    def _wait_for_any(self) -> Any:
        """Give the reference of an answer that is ready. A task may take any time, but loading has a limit."""
        has_running_task = any(assignment.task is not None for assignment in self._busy.values())
        ready, _ = self._ray.wait(list(self._busy), timeout=None if has_running_task else _SECONDS_BEFORE_WARNING)
        if not ready:
            log.warning("Waiting for %d workers, which are loading or find the cluster in use.", len(self._busy))
            ready, _ = self._ray.wait(list(self._busy), timeout=_SECONDS_TO_START)
        if not ready:
            raise InputError(f"a worker has not started in {_SECONDS_TO_START // 60} minutes; try fewer workers")
        return ready[0]

    def _replace(self, worker: Any, error: Exception, was_loading: bool) -> None:
        self._ray.kill(worker)
        if was_loading:
            self._failed_starts += 1
        if self._failed_starts >= _TRIES * self.size:
            raise InputError(
                "workers end as they start: each needs the same version of whitebox-lab, and room for the model"
            ) from error
        log.warning("A worker was lost. Its work is repeated, and another is starting.")
        self._free.append(self._new_worker())
        # Idle workers may have been lost too. Loading again finds that out, before a task uses up its tries on them.
        self._load_on_free_workers(self._packed_models)


def _workers_and_threads(
    machines: Sequence[dict[str, float]], requested_workers: int | None, placement: Placement
) -> tuple[int, int]:
    """Decide how many workers start, and how many threads each gets, from each machine's resources."""
    gpus_per_worker = placement.gpus_per_worker
    usable_machines = [machine for machine in machines if machine.get("GPU", 0) >= gpus_per_worker]
    cores_by_machine = [int(machine["CPU"]) for machine in usable_machines if machine.get("CPU")]
    if gpus_per_worker:
        max_workers = sum(int(machine.get("GPU", 0)) // gpus_per_worker for machine in machines)
        default_workers = max_workers
    else:
        max_workers = sum(cores_by_machine)
        default_workers = sum(min(cores, _CPU_WORKERS_PER_MACHINE) for cores in cores_by_machine)

    n_workers = requested_workers or default_workers
    if max_workers == 0 or n_workers > max_workers:
        raise InputError(_no_room(max_workers, placement))
    workers_per_machine = math.ceil(n_workers / max(len(cores_by_machine), 1))
    threads = min(cores_by_machine, default=1) // workers_per_machine
    return n_workers, max(threads, 1)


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
