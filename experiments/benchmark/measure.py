"""Times one contender in a process of its own, so that no other's memory, caches or patches reach it."""

import gc
import multiprocessing
import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from transformers.utils import logging

from experiments.benchmark.lineup import Contender
from experiments.benchmark.machine import clock
from experiments.benchmark.setups import Setup, build_model
from experiments.benchmark.works import Work
from lab.hooks.attention.kernels import without_cudnn_attention

T = TypeVar("T")


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    """Weights included: the process's resident memory on a CPU, and torch's allocations on a GPU."""
    output: np.ndarray
    """Tokens as [rows, new tokens], or activations as [rows, layers, width]."""


def preload(libraries: Sequence[str] = ()) -> None:
    """Import once what every process needs, and `libraries`, in the server from which they are forked."""
    multiprocessing.set_forkserver_preload([__name__, "peft", *libraries])


def isolated(function: Callable[..., T], setup: Setup, *arguments: Any) -> T:
    """Call `function(setup, *arguments)` in a fresh process, unless the setup asks for this one."""
    if not setup.separate_processes:
        gc.collect()  # The last contender's model may be held by a reference cycle.
        return function(setup, *arguments)
    # An import may touch CUDA, which does not survive a fork.
    context = multiprocessing.get_context("spawn" if setup.device == "cuda" else "forkserver")
    with ProcessPoolExecutor(1, context, logging.disable_progress_bar) as pool:
        return pool.submit(function, setup, *arguments).result()


# Plans that cuDNN builds for each new shape would be charged to the peers, as we never use its attention.
@without_cudnn_attention()
def measure(setup: Setup, contender: Contender, work: Work, warm_up: Work) -> Measurement:
    """Build the contender's driver, warm it up, and time one run of the work."""
    if not contender.edited:
        work = work.without_edits()
        warm_up = warm_up.without_edits()
    driver = import_module(f"{__package__}.contenders.with_{contender.library}").Driver(build_model(setup))
    driver.run(warm_up, contender.batching(warm_up, setup))
    batches = contender.batching(work, setup)
    reset_peak(setup)
    start = clock(setup)
    output = driver.run(work, batches)
    return Measurement(clock(setup) - start, peak_bytes(setup), output)


def reset_peak(setup: Setup) -> None:
    gc.collect()
    if setup.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        # Only Linux can reset it. Elsewhere the peak includes loading.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(setup: Setup) -> int:
    if setup.device == "cuda":
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
