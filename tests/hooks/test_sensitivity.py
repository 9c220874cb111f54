"""Gradients with respect to inputs, against the stock model's own autograd, and the count of tokens."""

import pytest
import torch

import lab
from lab.hooks.meter import Meter
from lab.hooks.sensitivity import LayerSlice, swap_gains
from tests import tiny


def stock(hf, ids, layer=None, vector=None, embeddings=None):
    """The logits, and each block's output."""
    seen = []

    def hook(block, _args, output):
        seen.append(output + vector if len(seen) == layer else output)
        return seen[-1]

    hooks = [block.register_forward_hook(hook) for block in hf.model.layers]
    inputs = {"input_ids": torch.tensor([ids])} if embeddings is None else {"inputs_embeds": embeddings[None]}
    logits = hf(**inputs).logits[0]
    for handle in hooks:
        handle.remove()
    return logits, [output[0] for output in seen]


def reply_logprob(logits, chat):
    return logits.log_softmax(-1)[range(chat.prompt_end - 1, chat.reply_end - 1), chat.reply].sum()


def chats(model):
    return [model.tokenize(prompt).answered(tiny.ids(3, seed)) for seed, prompt in enumerate(["Hi you", "Hi there"])]


def test_the_gain_of_a_swap_is_the_embedding_gradient(wrap):
    model, expected = wrap(hf := tiny.hf_model()), 0
    table, places = hf.get_input_embeddings().weight.detach(), [[3, 7], [3, 9]]
    for chat, own in zip(chats(model), places, strict=True):
        embeddings = table[list(chat.ids)].requires_grad_()
        score = reply_logprob(stock(hf, chat.ids, embeddings=embeddings)[0], chat)
        expected += torch.autograd.grad(score, embeddings)[0][own] @ table.T
    torch.testing.assert_close(swap_gains(model, chats(model), places), expected, atol=1e-4, rtol=1e-3)


def test_a_slice_gives_the_change_and_its_gradient(wrap):
    model, vectors = wrap(hf := tiny.hf_model()), torch.stack([tiny.vector(0), tiny.vector(1)]).requires_grad_()
    prompts = [model.tokenize(text) for text in ("Hi you", "Hi there")]
    expected = torch.stack(
        [
            torch.stack([stock(hf, p.ids, 0, v)[1][1][-2:] - stock(hf, p.ids)[1][1][-2:] for p in prompts])
            for v in vectors
        ]
    )
    cut = LayerSlice(model, prompts, 0, 1, 2)
    torch.testing.assert_close(cut.changes(vectors.detach()), expected.detach(), atol=1e-4, rtol=1e-3)
    (gradient,) = torch.autograd.grad(expected[0].square().sum() + 2 * expected[1].square().sum(), vectors)
    found = cut.gradient(vectors, lambda index, change: (index + 1) * change.square().sum())
    torch.testing.assert_close(found, gradient, atol=1e-2, rtol=1e-3)


def test_the_meter_counts_blocks_passed_and_a_backward_pass_twice():
    model, ids = lab.Model(tiny.hf_model(), tiny.tokenizer()), tiny.ids(12)

    def cost(work):
        with (meter := Meter()).watching(model, None):
            work()
        return meter.tokens

    assert cost(lambda: model.capture([ids])) == pytest.approx(12)
    assert cost(lambda: model.capture([ids], [0])) == pytest.approx(4)
    chat = model.tokenize(ids[:9]).answered(ids[9:])
    assert cost(lambda: swap_gains(model, [chat], [[0]])) == pytest.approx(3 * cost(lambda: model.logprobs([chat])))


def test_a_vectors_gradient_over_many_tokens_survives_half_precision():
    def gradient(dtype):
        model = lab.Model(tiny.hf_model(initializer_range=0.05).to(dtype), None)
        chats = model._inputs.tokenize([tiny.ids(100, seed) for seed in range(20)], [[7] * 100] * 20)
        vector = torch.zeros(tiny.WIDTH, requires_grad=True)
        lab.optimize(model, chats, lambda: [lab.Steer(vector, 0)], vector, "reply", steps=1)
        return vector.grad

    expected = gradient(torch.float32)
    assert (gradient(torch.bfloat16) - expected).norm() < 0.02 * expected.norm()
