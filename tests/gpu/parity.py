"""Compares each attention path on the GPUs with the stock model, run on one row at a time in float32 on the CPU.

How much half precision rounds depends on the model. So the stock model also runs in half precision, and its own
error sets the tolerance.
"""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import lab
from lab.hooks.attention import kernels
from tests import solo, tiny

# Two ways to round the same sums differ by about as much as each differs from the truth.
_MAX_TIMES_STOCK_ERROR = 3
# The reference cannot show the rounding of float32, which is its own precision.
_MIN_TOLERANCE = 1e-4
_NEW_TOKENS = 4
_LAST_LAYER = tiny.LAYERS - 1

_STEM = tiny.ids(9)
# The rows share prefixes, one lies inside another, and one is longer than a tile of flash attention.
_PROMPTS = [_STEM, tiny.ids(140, 1), _STEM, _STEM[:5] + tiny.ids(9, 2), _STEM[:3]]
_EDITS = [
    [],
    [lab.ActivationNoise(0, 0.5, norm=2.0)],
    [lab.Steer(tiny.vector(0), 1, 0.3, "response")],
    [lab.WeightNoise(0.02, 1)],
    [],
]
_SETTINGS = {
    "llama": {"head_dim": 128},  # The flash kernel differs by head size, and this is the usual one.
    "gemma3_text": {"tie_word_embeddings": True},
    # Each token takes every expert, so that rounding cannot change its route.
    "mixtral": {"num_experts_per_tok": 4},
    "gpt_oss": {"num_experts_per_tok": 4},
}


class Case(NamedTuple):
    path: str
    """flash, sdpa or explicit, which are the kernels of the packed path, or padded."""
    kind: str
    dtype: str = "bfloat16"

    def __str__(self):
        return " ".join(self)


# Between them these have grouped key heads, sliding windows, learned positions and keys that blocks share.
_ON_EVERY_PATH = ("llama", "gemma3_text", "gpt2", "gemma4_text")
CASES = [
    *(Case(path, kind) for path in ("flash", "sdpa", "padded") for kind in _ON_EVERY_PATH),
    Case("flash", "mixtral"),
    Case("flash", "llama", "float16"),
    Case("sdpa", "llama", "float32"),
    Case("explicit", "gemma2"),
    Case("explicit", "gpt_oss"),
    *(Case("padded", kind) for kind in ("bloom", "lfm2", "mamba", "llama4_text")),
]


def compare(case, folder):
    """Raise if a result is further from the stock model's than rounding explains. Return the errors as text."""
    dtype = getattr(torch, case.dtype)
    stock = tiny.hf_model(case.kind, initializer_range=0.1, **_SETTINGS.get(case.kind, {}))
    stock.generation_config.eos_token_id = None
    for weight in stock.parameters():
        weight.data = weight.data.to(dtype).float()
    stock.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)

    model = _load_on_path(folder, dtype, case.path)
    # Without SDPA's math kernel, a call that needs its quadratic memory is an error.
    fused_only = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    with (
        nullcontext() if case.path == "padded" else fused_only,
        patch.object(kernels, "flash", wraps=kernels.flash) as flash,
    ):
        replies, ours = _our_results(model)
    assert flash.called == (case.path == "flash"), f"flash attention was called {flash.call_count} times"

    expected = _stock_results(stock, replies)
    rounded = _stock_results(_in_precision(stock, dtype), replies)
    errors = []
    for name in expected:
        error = _relative_error(ours[name], expected[name])
        tolerance = max(_MAX_TIMES_STOCK_ERROR * _relative_error(rounded[name], expected[name]), _MIN_TOLERANCE)
        assert error <= tolerance, f"{name}: the error is {error:.1e}, and the tolerance is {tolerance:.1e}"
        errors.append(f"{name} {error:.0e}")
    return ", ".join(errors)


def _load_on_path(folder, dtype, path):
    """The tokenizer is left out, so that no stop token ends a reply early."""
    model = lab.Model(lab.load(folder, dtype=dtype, device="auto").hf_model, packed=path != "padded")
    if path != "padded":
        assert model.path == "packed" and model._engine.local.path.use_flash, model.path_reason
        assert model._engine.local.path.fast_kernels, model.path_reason
    if path == "sdpa":
        model._engine.local.path = replace(model._engine.local.path, use_flash=False)
    return model


def _in_precision(stock, dtype):
    """Rotary frequencies are buffers, and stay in float32 as they do when transformers loads a model."""
    rounded = copy.deepcopy(stock)
    for weight in rounded.parameters():
        weight.data = weight.data.to(dtype)
    return rounded


def _our_results(model):
    generations = model.generate(_PROMPTS, _NEW_TOKENS, edits=_EDITS, layers=[_LAST_LAYER], at="all")
    activations = [generation.activations[_LAST_LAYER] for generation in generations]
    logprobs = model.logprobs(generations, edits=_EDITS)
    chats = [model.tokenize(generation) for generation in generations]
    vector = torch.zeros(tiny.WIDTH, requires_grad=True)
    lab.optimize(model, chats, lambda: [lab.Steer(vector, 0)], vector, "reply", steps=1)
    gradient = -len(chats) * vector.grad  # Of the summed log-likelihood.
    return [generation.token_ids for generation in generations], _by_name(activations, logprobs, gradient)


def _stock_results(stock, replies):
    activations = []
    logprobs = []
    gradient = torch.zeros(tiny.WIDTH)
    for prompt, reply, edits in zip(_PROMPTS, replies, _EDITS, strict=True):
        logits, by_layer = solo.forward(stock, prompt + reply, edits, len(prompt))
        activations.append(by_layer[_LAST_LAYER])
        logprobs.append(_reply_logprobs(logits, reply))
        gradient += _stock_gradient(stock, prompt, reply)
    return _by_name(activations, logprobs, gradient)


def _stock_gradient(stock, prompt, reply):
    """Return the gradient of the reply's log-likelihood in a vector that is added to the first block's output."""
    vector = torch.zeros(tiny.WIDTH, requires_grad=True)

    def add_vector(_block, _args, output):
        if isinstance(output, tuple):
            return (output[0] + vector.to(output[0]), *output[1:])
        return output + vector.to(output)

    with solo.blocks(stock)[0].register_forward_hook(add_vector):
        logits = stock(torch.tensor([prompt + reply]), use_cache=False).logits[0]
    return torch.autograd.grad(_reply_logprobs(logits, reply).sum(), vector)[0]


def _reply_logprobs(logits, reply):
    return logits[-len(reply) - 1 : -1].float().log_softmax(dim=-1)[range(len(reply)), reply]


def _by_name(activations, logprobs, gradient):
    """New tokens are compared apart from the prompts, whose many tokens would hide a fault in decoding."""
    return {
        "prefill": torch.cat([row[:-_NEW_TOKENS] for row in activations]),
        "decoding": torch.cat([row[-_NEW_TOKENS:] for row in activations]),
        "logprobs": torch.cat(logprobs),
        "gradient": gradient,
    }


def _relative_error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())
