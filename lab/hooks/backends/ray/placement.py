"""Decides how many GPUs each worker takes, and which GPUs this process keeps for its own copy of the model."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lab.hooks.model import Model

# The rest of a worker's GPU is for its batches. An 8B model in half precision just fits a 24 GB card.
_MAX_SHARE_FOR_WEIGHTS = 0.7
# `device="auto"` leaves a slice of the model on every GPU. A worker fits beside a slice that is this small.
_MAX_SLICE_SHARE = 0.2
log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """Where the workers go."""

    gpus_per_worker: int
    reserved_gpus: frozenset[str]
    """The GPUs of this machine that no worker may take, as CUDA_VISIBLE_DEVICES names them."""


def plan_placement(models: Sequence[Model], cluster_has_gpus: bool, gpus_per_worker: int | None) -> Placement:
    """Plan for workers that each hold all of `models`. A `gpus_per_worker` that the user gave is kept."""
    weights = [weight for model in models for weight in model.hf_model.parameters()]
    bytes_by_gpu: Counter[int] = Counter()
    for weight in weights:
        if weight.is_cuda:
            bytes_by_gpu[weight.device.index] += weight.nbytes
    capacity = {gpu: torch.cuda.get_device_properties(gpu).total_memory for gpu in bytes_by_gpu}

    if gpus_per_worker is None and capacity:
        room_on_a_gpu = _MAX_SHARE_FOR_WEIGHTS * min(capacity.values())
        needed = math.ceil(sum(weight.nbytes for weight in weights) / room_on_a_gpu)
        gpus_per_worker = min(needed, len(capacity))
    elif gpus_per_worker is None:
        gpus_per_worker = _gpus_for_a_model_off_the_gpu(models[0], cluster_has_gpus)
    if gpus_per_worker == 0:
        return Placement(0, frozenset())

    first_gpus = {model._anatomy.device.index for model in models if model._anatomy.device.type == "cuda"}
    full_gpus = {gpu for gpu in bytes_by_gpu if bytes_by_gpu[gpu] > _MAX_SLICE_SHARE * capacity[gpu]}
    return Placement(gpus_per_worker, frozenset(map(_name_of_gpu, first_gpus | full_gpus)))


def _gpus_for_a_model_off_the_gpu(model: Model, cluster_has_gpus: bool) -> int:
    # On a machine with a GPU, the CPU was the user's choice. Ray counts a Mac's GPU too, which is not a CUDA device.
    if torch.cuda.is_available() or torch.backends.mps.is_available() or not cluster_has_gpus:
        return 0
    log.warning(
        "This machine has no GPU, so each worker takes one of the cluster's GPUs and loads the model there in %s. "
        "--dtype chooses the precision, and --gpus-per-worker 0 keeps the workers on CPUs.",
        str(model._anatomy.dtype).removeprefix("torch."),
    )
    return 1


def _name_of_gpu(index: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)
