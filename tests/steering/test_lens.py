import pytest
import torch

import lab
from tests import solo, tiny
from tests.notebook import shown


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "bloom"])
def test_the_lens_of_the_last_layer_is_the_stock_models_prediction(kind):
    hf = tiny.hf_model(kind)
    model = lab.Model(hf, tiny.tokenizer())
    expected = hf(torch.tensor([tiny.ids(7)])).logits[0, -1].softmax(-1).topk(4)
    (lens,) = lab.logit_lens(model, model.capture([tiny.ids(7)], [-1]), top=4)
    assert [token.id for token in lens.top] == expected.indices.tolist()
    assert [token.value for token in lens.top] == pytest.approx(expected.values.tolist(), 1e-4)


def test_a_tokens_own_unembedding_promotes_it_at_any_length(model):
    row = model.hf_model.lm_head.weight[65]
    short, opposite = lab.logit_lens(model, lab.Direction({0: 1e-6 * row, 1: -row}))
    assert (short.top[0].id, opposite.bottom[0].id) == (65, 65)
    assert short.top[0].value == pytest.approx(-opposite.bottom[0].value, 1e-4)


def test_a_view_holds_each_tokens_projection_and_the_whole_text(model):
    text, ids = "né 🍍<b>", list(model.tokenize("né 🍍<b>").ids)
    view = lab.view(model, lab.Direction({1: 7 * tiny.vector(0)}), [text])
    (tokens,) = view.chats
    expected = solo.forward(model.hf_model, ids)[1][1] @ tiny.vector(0) / tiny.vector(0).norm()
    assert [token.value for token in tokens] == pytest.approx(expected.tolist(), abs=1e-4)
    assert "".join(token.text for token in tokens) == f"<|turn|>u:{text}</s><|turn|>a:"
    assert text in shown(view) and view.to_frame().id.tolist() == ids
