"""Pretend CUDA devices for a machine that has none. The arithmetic runs on the CPU, under CUDA's rules on devices.

    with pretend.gpus(2) as log:
        model = lab.load(folder, device="auto")  # bfloat16, spread over cuda:0 and cuda:1
    print(log.launches, log.copies, log.syncs, log.attention)

docs/gpus.md says what this shows and what it cannot.
"""

from tests.gpu.pretend.log import Log
from tests.gpu.pretend.machine import gpus

__all__ = ["Log", "gpus"]
