"""The scheduler's estimate of training memory, against the tensors that autograd really saves."""

from contextlib import contextmanager

import pytest
import torch

import lab
from lab.hooks.engine.memory import MemoryEstimate
from tests import tiny
from tests.gpu import pretend
from tests.hooks import watch

# Llama-3-8B's ratios at a small width: the MLP is 3.5 times as wide, and four heads share a key head.
LLAMA_3 = {
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.02,
}


@contextmanager
def saved_bytes(hf):
    """Give a list that gets, for each forward pass, the bytes that autograd saved. Weights do not count."""
    weights = {weight.untyped_storage().data_ptr() for weight in hf.parameters()}
    passes = []
    seen = set()

    @watch.observer
    def start_pass(_module, _args):
        passes.append(0)
        seen.clear()

    def count(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights and storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            passes[-1] += storage.nbytes()
        return tensor

    with hf.register_forward_pre_hook(start_pass), torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
        yield passes


def train_one_step(model, n_chats, length, folder):
    """Return the bytes saved in each batch. The chats share only the template's first tokens."""
    chats = [
        [{"role": "user", "content": chr(65 + number) * length}, {"role": "assistant", "content": "Yes"}]
        for number in range(n_chats)
    ]
    with saved_bytes(model.hf_model) as passes:
        lab.train_lora(model, chats, folder, rank=1, epochs=1, batch_size=n_chats)
    return [size for size in passes if size]


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("llama", torch.float32),
        *((kind, torch.bfloat16) for kind in ("llama", "qwen3", "gemma2", "gemma3_text", "mixtral", "gpt_oss")),
    ],
    ids=str,
)
def test_a_training_batch_fills_its_half_of_free_memory_and_no_more(kind, dtype, packed, tmp_path):
    free_bytes = 16 * 2**20
    with pretend.gpus(free_bytes=free_bytes):
        hf = tiny.hf_model(kind, **LLAMA_3).to("cuda", dtype)
        batches = train_one_step(lab.Model(hf, tiny.tokenizer(), packed=packed), 12, 40, tmp_path)
    assert len(batches) > 1
    assert 0.4 < max(batches) / (free_bytes / 2) <= 1


@pytest.mark.parametrize("length", [50, 400])
def test_the_estimate_is_close_at_llama_3s_ratios(length, tmp_path):
    with pretend.gpus():
        model = lab.Model(tiny.hf_model(**LLAMA_3).to("cuda", torch.bfloat16), tiny.tokenizer())
        (measured,) = train_one_step(model, 1, length, tmp_path)
    template_and_reply = 10
    estimate = MemoryEstimate(model._anatomy).graph(length + template_and_reply, keeps_scores=False)
    assert estimate == pytest.approx(measured, rel=0.05)
