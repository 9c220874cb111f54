"""The engine plans with NumPy indices on the CPU, and hands them to torch here."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device_of(tensor: Tensor, index: NDArray[np.integer]) -> Tensor:
    """Put an index on the tensor's device, which can differ from block to block."""
    return torch.from_numpy(index).to(tensor.device, torch.int64, non_blocking=True)


def floats_on_device_of(tensor: Tensor, values: NDArray[np.floating]) -> Tensor:
    """Put numbers on the tensor's device in float32, without waiting for the device."""
    return torch.from_numpy(values).to(tensor.device, torch.float32, non_blocking=True)
