"""Makes torch and transformers believe that the machine has GPUs."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from lab.hooks.engine.kernels import gpu
from tests.gpu.pretend.functions import Functions
from tests.gpu.pretend.log import Log
from tests.gpu.pretend.operators import Operators
from tests.gpu.pretend.places import Generator


@contextmanager
def gpus(count=1, free_bytes=2**34, capability=(9, 0)):
    """Run the block on `count` pretend GPUs, and give its `Log`.

    What CUDA would refuse raises where it happens. If the code under test catches that, the block fails at its end.
    """
    log = Log()
    operators = Operators(log, capability)
    functions = Functions(log, operators, count, capability)
    run_backward = torch.autograd._engine_run_backward

    def run_backward_with_hooks_on_gpus(*args, **kwargs):
        with functions:  # torch leaves the mode while the mode handles a call, and a backward pass is one call.
            return run_backward(*args, **kwargs)

    def memory_by_device(limits=None):
        return dict(limits or dict.fromkeys([*range(count), "cpu"], free_bytes))

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(patch.multiple(torch.cuda, **_cuda_functions(count, free_bytes, capability)))
        enter(patch.object(torch, "Generator", Generator))
        enter(patch.object(torch.autograd, "_engine_run_backward", run_backward_with_hooks_on_gpus))
        enter(patch("transformers.modeling_utils.caching_allocator_warmup"))
        enter(patch("transformers.integrations.accelerate.get_max_memory", memory_by_device))
        # The compiler would build a kernel for a real GPU.
        enter(patch.object(gpu, "compiled_gate", lambda: log.as_one_launch("compiled gate")(gpu._gate)))
        # The modes hold in this thread only, so transformers must not load weights in others.
        enter(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        enter(operators)
        enter(functions)
        try:
            yield log
        except Exception as error:
            for fault in log.faults:
                error.add_note(f"device fault at {fault}")
            raise
    assert not log.faults, "\n".join(["These device faults were caught and hidden:", *log.faults])


def _cuda_functions(count, free_bytes, capability):
    properties = SimpleNamespace(
        name="pretend GPU",
        total_memory=free_bytes,
        major=capability[0],
        minor=capability[1],
        # transformers chooses a kernel for experts by the memory's bandwidth. These are an H100's figures.
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": count,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (free_bytes, free_bytes),
    }
    answers |= dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0)
    answers |= dict.fromkeys(["_lazy_init", "synchronize", "empty_cache", "reset_peak_memory_stats"])
    answers |= dict.fromkeys(["manual_seed_all", "get_rng_state", "set_rng_state"])
    return {name: _returning(answer) for name, answer in answers.items()}


def _returning(answer):
    return lambda *args, **kwargs: answer
