"""A model that carries someone else's hooks gives what stock transformers gives under them."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import nn

import lab
from tests import solo, tiny

PROMPTS = [tiny.ids(length, seed) for seed, length in enumerate((4, 4, 9))]


def mark_last_token(hidden):
    marked = hidden.clone()
    marked[:, -1] += 3 * tiny.vector(1, hidden.shape[-1])
    return marked


def after_block(hf):
    return hf.model.layers[0].register_forward_hook(lambda _module, _args, output: mark_last_token(output))


def before_projection(hf):
    return hf.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, args: mark_last_token(args[0]))


def on_the_head(hf):
    return hf.lm_head.register_forward_hook(lambda _module, _args, logits: mark_last_token(logits))


def on_every_module(hf):
    def hook(module, _args, output):
        return mark_last_token(output) if module is hf.model.layers[0].mlp else None

    return nn.modules.module.register_module_forward_hook(hook)


@contextmanager
def replaced_forward(hf):
    mlp = hf.model.layers[0].mlp
    original = mlp.forward
    mlp.forward = lambda hidden: mark_last_token(original(hidden))
    yield
    del mlp.forward


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return mark_last_token(self.inner(hidden))


@contextmanager
def wrapper_module(hf):
    block = hf.model.layers[0]
    block.mlp = Wrapper(block.mlp)
    yield
    block.mlp = block.mlp.inner


def decorated_hook(hf):
    hook = torch.no_grad()(lambda _module, _args, output: mark_last_token(output))
    return hf.model.layers[0].register_forward_hook(hook)


@contextmanager
def appended_module(hf):
    block = hf.model.layers[0]
    block.mlp = nn.Sequential(block.mlp, Wrapper(nn.Identity()))
    yield
    block.mlp = block.mlp[0]


def patched_class(hf):
    kind = type(hf.model.layers[0].mlp)
    original = kind.forward
    return patch.object(kind, "forward", lambda self, hidden: mark_last_token(original(self, hidden)))


HOOKS = [after_block, before_projection, on_the_head, on_every_module, decorated_hook]
HOOKS += [replaced_forward, wrapper_module, appended_module, patched_class]


@pytest.mark.parametrize("hooked", HOOKS)
def test_every_method_gives_what_the_stock_model_gives_under_the_hook(hooked, wrap):
    hf = tiny.hf_model()
    model = wrap(hf)
    reply = [7, 8, 9]
    with hooked(hf), torch.no_grad():
        captured = model.capture(PROMPTS, [1], at="all")[1]
        scores = model.logprobs(PROMPTS, [reply] * 3)
        rows = model.generate(PROMPTS, 4)
        assert model.path == "padded"
        assert "each row runs alone" in model.path_reason
        for index, prompt in enumerate(PROMPTS):
            ids = torch.tensor([prompt])
            solo.assert_close(captured[index], solo.forward(hf, prompt)[1][1])
            logprobs = hf(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            solo.assert_close(scores[index], logprobs[range(3), reply])
            stock = hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)
            assert rows[index].token_ids == stock[0, len(prompt) :].tolist()


def test_the_fast_path_returns_when_the_hook_is_removed():
    hf = tiny.hf_model()
    with after_block(hf):
        model = lab.Model(hf, tiny.tokenizer())
        assert "a hook on model.layers.0" in model.path_reason
    assert model.path == "packed"


def test_wrapping_neither_calls_nor_reorders_the_users_hooks():
    hf = tiny.hf_model()
    calls = []
    for name in "ab":
        hf.model.layers[0].register_forward_hook(lambda *_, name=name: calls.append(name))
    lab.Model(hf, tiny.tokenizer()).capture([PROMPTS[0]], [0])
    assert calls == ["a", "b"]


def test_the_hooks_of_transformers_itself_keep_the_fast_path():
    hf = tiny.hf_model()
    hf.enable_input_require_grads()
    hf(torch.tensor([PROMPTS[0]]), output_hidden_states=True)
    assert lab.Model(hf, tiny.tokenizer()).path == "packed"
