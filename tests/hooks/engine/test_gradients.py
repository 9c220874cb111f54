"""Gradients against plain autograd on one example in evaluation mode."""

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel

from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine.rows import Row
from tests import solo, tiny

EXAMPLES = [(tiny.ids(3), tiny.ids(6, 1)), (tiny.ids(9), tiny.ids(1, 2)), (tiny.ids(1, 3), tiny.ids(4, 4))]


@pytest.fixture
def adapted(save_lora):
    hf = tiny.hf_model()
    return PeftModel.from_pretrained(hf, save_lora(hf, lora_dropout=0.5), is_trainable=True).train()


def trainable(adapted):
    return [weight for weight in adapted.parameters() if weight.requires_grad]


def as_rows(examples):
    return [Row(Tokens((*prompt, *reply), len(prompt), len(prompt) + len(reply))) for prompt, reply in examples]


def assert_equals_autograd(result, adapted, examples):
    adapted.eval()
    loss = 0
    for prompt, reply in examples:
        logits = adapted(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        loss += F.cross_entropy(logits, torch.tensor(reply), reduction="sum")
    adapted.train()
    assert result[0] == pytest.approx(loss.item(), rel=1e-5)
    for actual, expected in zip(result[1], torch.autograd.grad(loss, trainable(adapted)), strict=True):
        solo.assert_close(actual, expected)


def test_gradients_equal_solo_autograd_without_dropout(adapted, wrap):
    engine = wrap(adapted)._engine.gradients
    for examples in [*([example] for example in EXAMPLES), EXAMPLES, EXAMPLES[:1] * 2]:
        assert_equals_autograd(engine.loss_gradients(as_rows(examples), trainable(adapted)), adapted, examples)
    assert all(weight.grad is None for weight in adapted.parameters())


@pytest.mark.parametrize("length", [1, 4])
def test_an_empty_reply_adds_nothing(length, adapted, wrap):
    engine, empty = wrap(adapted)._engine.gradients, as_rows([(tiny.ids(length), [])])
    assert_equals_autograd(engine.loss_gradients(empty + as_rows(EXAMPLES), trainable(adapted)), adapted, EXAMPLES)
    loss, gradients = engine.loss_gradients(empty, trainable(adapted))
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


def test_a_batch_that_runs_out_of_memory_in_the_backward_pass_is_counted_once(adapted, wrap):
    engine, failures = wrap(adapted)._engine.gradients, [torch.OutOfMemoryError()]

    def fail_once(_gradient):
        if failures:
            raise failures.pop()

    trainable(adapted)[0].register_hook(fail_once)
    result = engine.loss_gradients(as_rows(EXAMPLES), trainable(adapted))
    assert not failures
    assert_equals_autograd(result, adapted, EXAMPLES)
