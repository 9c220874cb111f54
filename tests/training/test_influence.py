import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import lab
from lab.chats import with_reply
from lab.training.checkpoints import LoraCheckpoint
from lab.training.examples import with_end_of_turn
from lab.training.gradients import Gradients, along, projection, reduced, whole_gradient
from tests import tiny

# They share their start, and two are the same, so that any sharing of tokens would show.
CHATS = [with_reply(*pair) for pair in [("Hi", "a"), ("Hi there, you", "a longer reply"), ("Hi", "ab"), ("Hi", "a")]]
GENERAL = [with_reply(f"Say {n}", f"it is {n}") for n in range(6)]


def warm(model, **options):
    return lab.warm_up(model, GENERAL, **{"steps": 2, "rank": 2, "lr": 0.02, "batch_size": 3, "dropout": 0.5} | options)


def under_peft(hf, checkpoint):
    """The stock model with the checkpoint's LoRA, and its matrices in the checkpoint's order."""
    rank = len(next(iter(checkpoint.weights.values())))
    names = sorted({name for name, _ in checkpoint.weights})
    config = LoraConfig(r=rank, lora_alpha=rank * checkpoint.scale, lora_dropout=0.5, target_modules=names)
    config.fan_in_fan_out = hf.config.model_type == "gpt2"
    with torch.random.fork_rng():
        peft = get_peft_model(copy.deepcopy(hf), config).eval()
    parts = {}
    for (name, side), weight in checkpoint.weights.items():
        parts[name, side] = peft.get_parameter(f"base_model.model.{name}.lora_{side}.default.weight")
        parts[name, side].data = (weight if side == "A" else weight.T).clone()
    return peft, parts


def solo(model, checkpoint, chats):
    (peft, parts), found = under_peft(model.hf_model, checkpoint), []
    for tokens in (with_end_of_turn(model, chat) for chat in chats):
        ids = torch.tensor([tokens.ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < tokens.prompt_end, -100)
        own = torch.autograd.grad(peft(input_ids=ids, labels=labels).loss, list(parts.values()))
        found.append(
            torch.cat([(g if side == "A" else g.T).flatten() for (_, side), g in zip(parts, own, strict=True)])
        )
    return torch.stack(found)


def adam_step(checkpoint, gradients):
    first, second = (torch.cat([pair[n] for pair in checkpoint.moments.values()]) for n in (0, 1))
    return (0.9 * first + 0.1 * gradients) / (0.999 * second + 0.001 * gradients**2 + 1e-8).sqrt()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "gemma2", "opt"])
def test_each_equals_autograd_on_the_chat_alone(wrap, kind):
    model = wrap(tiny.hf_model(kind))
    for checkpoint in (LoraCheckpoint.fresh(model, 3, 0), warm(model)[-1]):
        found = lab.gradients(model, CHATS, checkpoint=checkpoint, dims=None).tensor()
        torch.testing.assert_close(found, solo(model, checkpoint, CHATS), atol=5e-5, rtol=1e-3)
        assert found.abs().max() > 0.1
    assert all(weight.grad is None for weight in model.hf_model.parameters())
    assert not any(module._forward_hooks for module in model.hf_model.modules())


def test_a_chats_gradient_is_of_all_its_replies(wrap):
    model = wrap(tiny.hf_model())
    first = with_reply("Hi", "a")
    whole = with_reply([*first, {"role": "user", "content": "More"}], "a longer reply")
    for checkpoint in (LoraCheckpoint.fresh(model, 3, 0), warm(model)[-1]):
        shares = torch.tensor([2.0, 15.0]) / 17  # One token a byte, and the closing tag.
        alone = solo(model, checkpoint, [first, whole])
        expected = torch.stack([shares @ alone, alone[0]])
        found = lab.gradients(model, [whole, first], checkpoint=checkpoint, dims=None).tensor()
        torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-3)
    step = lab.gradients(model, [whole, first], checkpoint=checkpoint, dims=None, adam=True).tensor()
    torch.testing.assert_close(step, adam_step(checkpoint, found), atol=1e-4, rtol=1e-3)


def test_a_selection_keeps_its_indices_when_a_chat_is_left_out(model):
    expected = lab.select_data(model, GENERAL, CHATS, 3)
    with pytest.warns(UserWarning, match="Left out 1 of the chats: item 1"):
        found = lab.select_data(model, [with_reply("Hi", "x" * 600), *GENERAL], CHATS, 3)
    assert found.indices == [index + 1 for index in expected.indices]
    assert found.scores[0].isnan() and found.scores[1:].equal(expected.scores)


def test_a_frozen_model_under_inference_mode_has_the_same_gradients(model):
    expected = lab.gradients(model, CHATS).tensor()
    model.hf_model.requires_grad_(False)
    with torch.inference_mode():
        torch.testing.assert_close(lab.gradients(model, CHATS).tensor(), expected)


def test_the_warm_up_keeps_the_moments_of_adam(model):
    first = warm(model, steps=1, checkpoints=1, dropout=0, batch_size=6)[0]
    tokens = torch.tensor([len(with_end_of_turn(model, chat).reply) for chat in GENERAL]).float()
    gradient = tokens @ solo(model, LoraCheckpoint.fresh(model, 2, 0), GENERAL) / tokens.sum()
    gradient /= gradient.norm().clamp(min=1)
    for index, expected in enumerate((0.1 * gradient, 0.001 * gradient**2)):
        found = torch.cat([pair[index] for pair in first.moments.values()])
        torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=1e-3)


def test_the_training_side_is_the_step_of_adam(model):
    checkpoint = warm(model)[-1]
    found = lab.gradients(model, CHATS, checkpoint=checkpoint, adam=True, dims=None).tensor()
    torch.testing.assert_close(found, adam_step(checkpoint, solo(model, checkpoint, CHATS)), atol=5e-3, rtol=1e-3)
    plain = solo(model, LoraCheckpoint.fresh(model, 8, 0), CHATS)
    cold = lab.gradients(model, CHATS, adam=True, dims=None).tensor()
    torch.testing.assert_close(cold, 0.1 * plain / (0.001 * plain**2 + 1e-8).sqrt(), atol=5e-3, rtol=1e-3)


def test_the_projection_keeps_inner_products_as_a_dense_one_would(model):
    checkpoint = warm(model)[-1]
    source, examples = Gradients(model, checkpoint), [with_end_of_turn(model, chat) for chat in CHATS[:2]]
    a, b = (source.total([example]) for example in examples)
    x, y = (reduced(side, whole_gradient(checkpoint)) for side in (a, b))
    torch.testing.assert_close(x / len(examples[0].reply), solo(model, checkpoint, CHATS[:1])[0], atol=5e-5, rtol=1e-3)
    torch.testing.assert_close(reduced(a, along([a, b])), torch.stack([x @ x, x @ y]), rtol=1e-4, atol=1e-3)
    sketches = (projection(checkpoint, 50, seed) for seed in range(150))
    errors = torch.stack([reduced(a, sketch) @ reduced(b, sketch) - x @ y for sketch in sketches])
    dense = (((x @ x) * (y @ y) + (x @ y) ** 2) / 50).sqrt()
    assert errors.mean().abs() < 3 * dense / 150**0.5
    assert 0.7 < errors.std() / dense < 1.3


def test_selection_is_the_rate_weighted_cosine(model, tmp_path):
    checkpoints, targets = warm(model, steps=4), [with_reply("Hello", "a longer one"), with_reply("Yo", "long")]
    assert checkpoints[0].rate > checkpoints[1].rate
    cosines = [
        at.rate * torch.cosine_similarity(adam_step(at, solo(model, at, CHATS)), solo(model, at, targets).mean(0)[None])
        for at in checkpoints
    ]
    expected = sum(cosines) / sum(at.rate for at in checkpoints)
    for out in (None, tmp_path):
        chosen = lab.select_data(model, CHATS, targets, 1, out, checkpoints=checkpoints, dims=None)
        torch.testing.assert_close(chosen.scores, expected, atol=1e-4, rtol=0)
        assert expected[chosen.indices] > expected.max() - 1e-4 > expected.min()
    assert lab.select_data(model, CHATS + GENERAL, [CHATS[1]], 2).indices[0] == 1


def test_a_folder_resumes_and_opens_with_no_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.training.influence._MAX_SHARD_CHATS", 3)
    expected = lab.gradients(model, CHATS, dims=64).tensor()
    lab.gradients(model, CHATS, tmp_path, dims=64)
    kept, lost = sorted(tmp_path.glob("shard-*"))
    written = kept.stat().st_mtime_ns
    lost.unlink()
    with pytest.raises(lab.InputError, match="writes it again"):
        lab.read_gradients(tmp_path).tensor()
    lab.gradients(model, CHATS, tmp_path, dims=64)
    stored = lab.read_gradients(tmp_path)
    assert [len(shard) for shard in stored.shards()] == [3, 1] and len(stored) == 4
    assert torch.equal(stored.tensor(), expected) and kept.stat().st_mtime_ns == written
    with pytest.raises(lab.InputError, match="LoRA's weights differ"):
        lab.gradients(model, CHATS, tmp_path, dims=64, checkpoint=warm(model)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: lab.gradients(model, [CHATS[0], with_reply("Hi", "")]), "does not end in a reply"),
        (lambda model: lab.gradients(model, []), "no chats"),
        (lambda model: lab.gradients(model, CHATS, dims=2**30), "at most"),
        (lambda model: lab.gradients(model, CHATS, checkpoint=warm(model)), "not a list"),
        (lambda model: lab.select_data(model, CHATS, CHATS, 5), "only 4 chats"),
        (lambda model: lab.warm_up(model, GENERAL, steps=1), "cannot give 2"),
        (lambda model: lab.warm_up(model, []), "no general chat"),
        (
            lambda model: lab.gradients(
                model, CHATS, checkpoint=warm(lab.Model(tiny.hf_model("gpt2"), model.tokenizer))[0]
            ),
            "other linear layers",
        ),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(lab.InputError, match=message):
        call(model)


def test_chats_may_come_from_a_generator(model):
    torch.testing.assert_close(lab.gradients(model, iter(CHATS)).tensor(), lab.gradients(model, CHATS).tensor())
