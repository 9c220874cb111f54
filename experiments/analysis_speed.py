"""How long do the probe suite and the bake-off take, given activations? Run: python -m experiments.analysis_speed"""

import time
from collections.abc import Callable

import numpy as np

import lab

rng = np.random.default_rng(0)
MAX_RANK = 576


def activations(*shape: int) -> np.ndarray:
    """Draw activations whose variance falls off from one principal axis to the next, as that of real ones does."""
    *leading, width = shape
    rank = min(width, MAX_RANK)
    axes, _ = np.linalg.qr(rng.normal(size=(width, rank)))
    coordinates = rng.normal(size=(*leading, rank)) / np.sqrt(np.arange(1, rank + 1))
    return coordinates @ axes.T


def timed(name: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)


labels = np.arange(500) % 2
examples = activations(3, 9, 500, 576) + 0.01 * np.outer(labels, rng.normal(size=576))
by_point = {point: dict(enumerate(layers)) for point, layers in zip("abc", examples, strict=True)}
timed("135 cells, 500 examples, width 576", lambda: lab.probe_activations(by_point, labels, permutations=0))
timed("the same with 200 permutations", lambda: lab.probe_activations(by_point, labels, permutations=200))

clouds = {(point, layer): activations(16, size, 3584) for point, size in enumerate((1, 50, 50)) for layer in range(8)}
measured = rng.normal(size=(16, 16))
timed(
    "bake-off, 16 conditions, 50 questions, 8 layers, 3 read points, width 3,584, scored",
    lambda: lab.geometry.score(lab.geometry.compare(clouds).distances, measured),
)
