"""Surveys what all works need to know: the hardware, its rates and the model's dimensions."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lab
from experiments.benchmark.setups import Setup, build_model

_LIBRARIES = ("whitebox-lab", "torch", "transformers", "peft", "nnsight", "transformer-lens", "numpy")


@dataclass(frozen=True)
class Survey:
    """What is measured once, before any contender runs."""

    hardware: str
    flops: float
    """The best rate of any kernel at any of the model's shapes, in FLOP/s."""
    kernel: str
    bandwidth: float
    """The best rate at which the weights of all the model's linear layers can be read, in bytes a second."""
    bytes_per_weight: int
    path: str
    vocabulary: int
    width: int
    depth: int
    shapes: dict[str, tuple[int, ...]]
    """The numbers of inputs and outputs of each linear layer."""
    norms: list[float]
    """Each layer's usual residual norm, which sets the size of the edits."""


def take_survey(setup: Setup) -> Survey:
    hf = build_model(setup)
    model = lab.Model(hf, None)
    shapes = projection_shapes(hf)
    flops, kernel = _best_rate(setup, set(shapes.values()))
    norms = model.usual_norms([list(range(100, 164))])
    return Survey(
        hardware=describe_hardware(setup),
        flops=flops,
        kernel=kernel,
        bandwidth=_best_bandwidth(setup, hf),
        bytes_per_weight=setup.dtype.itemsize,
        path=model.path,
        vocabulary=hf.config.vocab_size,
        width=model.d_model,
        depth=model.n_layers,
        shapes=shapes,
        norms=norms,
    )


def projection_shapes(hf: Any) -> dict[str, tuple[int, ...]]:
    """Give the inputs and outputs of each linear layer in the blocks, under the name that seeds its noise."""
    modules = hf.model.layers.named_modules(prefix="model.layers")
    return {name: (item.in_features, item.out_features) for name, item in modules if isinstance(item, nn.Linear)}


def clock(setup: Setup) -> float:
    """Give the time once the device has finished what it was given."""
    if setup.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def versions() -> dict[str, str]:
    version_by_name = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            version_by_name[name] = metadata.version(name)
    return version_by_name


def _best_rate(setup: Setup, shapes: set[tuple[int, ...]]) -> tuple[float, str]:
    """Time each kernel three times at each shape, and give the best FLOP/s with that kernel's name."""
    # A GPU holds its boost clock through a short burst, so it is timed over a longer one.
    calls = 50 if setup.device == "cuda" else 3
    rates = []
    for inputs, outputs in shapes:
        weight = torch.randn(outputs, inputs, device=setup.device, dtype=setup.dtype)
        for tokens in (setup.batch_tokens // 16, setup.batch_tokens // 4, setup.batch_tokens):
            hidden = torch.randn(tokens, inputs, device=setup.device, dtype=setup.dtype)
            for name, product in [*_products(hidden, weight).items()] * 3:
                start = clock(setup)
                for _ in range(calls):
                    product()
                seconds = clock(setup) - start
                rates.append((2 * calls * tokens * inputs * outputs / seconds, name))
    return max(rates)


def _products(hidden: Tensor, weight: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Give each way to compute one linear layer, by the name of its kernel."""
    products: dict[str, Callable[[], Tensor]] = {"F.linear": partial(F.linear, hidden, weight)}
    if hidden.is_cpu and torch.backends.mkldnn.is_available():
        products["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, hidden, weight, None, "none", [], "")  # noqa: SLF001
        if torch.backends.mkl.is_available():
            packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(hidden))  # noqa: SLF001
            products["packed MKL"] = partial(torch.ops.mkl._mkl_linear, hidden, packed, weight, None, len(hidden))  # noqa: SLF001
    return products


def _best_bandwidth(setup: Setup, hf: Any) -> float:
    """Sum every weight, which reads it faster than a product of one token does."""
    weights = [module.weight for module in hf.modules() if isinstance(module, nn.Linear)]
    times = []
    for _ in range(5):
        start = clock(setup)
        for weight in weights:
            weight.sum()
        times.append(clock(setup) - start)
    return sum(weight.nbytes for weight in weights) / min(times)


def describe_hardware(setup: Setup) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    host = (
        f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} of "
        f"{psutil.cpu_count()} threads, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    )
    if setup.device != "cuda":
        return host
    card = torch.cuda.get_device_properties(0)
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}; {host}"
