"""Do memory and time grow as they should? Each size runs in a fresh process. Run: python -m experiments.scale"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import lab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(work: str, rows: int) -> str:
    model = lab.load(MODEL, device="cpu")
    draws = np.random.default_rng(0)
    start = time.perf_counter()
    if work == "capture":
        with tempfile.TemporaryDirectory() as folder:
            model.capture(draws.integers(32, 40_000, (rows, 4)).tolist(), out=folder)
    else:
        prompts = draws.integers(32, 40_000, (10, 64)).tolist() * (rows // 10)
        model.generate(prompts, 4, edits=[[lab.ActivationNoise(24, 0.5, seed, norm=1.0)] for seed in range(rows)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return f"{work}, {rows:,} rows: {time.perf_counter() - start:.1f} s, peak {peak:.2f} GiB"


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for size in (("capture", 1_000), ("capture", 10_000), ("sweep", 400), ("sweep", 4_000)):
            print(pool.submit(measure, *size).result(), flush=True)
