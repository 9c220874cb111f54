"""Training against PEFT and a plain AdamW loop."""

import copy
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import lab
from lab.runs.folder import RunFolder
from lab.seeds import seeded_rng
from lab.training import lora
from lab.training.lora import Trainer, train_lora
from lab.training.recipe import Recipe
from tests import solo, tiny

KINDS = ["llama", "gpt2"]
RECIPE = {"rank": 4, "alpha": 6, "lr": 0.01, "warmup": 0.3, "epochs": 2, "batch_size": 2}
PAIRS = [("Hi", "Hello there"), ("Hi", "Hey"), ("Name a fruit", "Fig"), ("2+2?", "4"), ("Why?", "Because")]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CHATS = [chat(*pair) for pair in PAIRS]


def encode(text):
    return tiny.tokenizer().encode(text, add_special_tokens=False)


def stock_loss(hf, examples):
    """Transformers' own loss on a padded batch of (ids without loss, ids with loss)."""
    longest = max(len(prompt + reply) for prompt, reply in examples)
    ids, labels = torch.zeros(len(examples), longest, dtype=torch.long), torch.full((len(examples), longest), -100)
    for row, (prompt, reply) in enumerate(examples):
        ids[row, : len(prompt + reply)] = torch.tensor(prompt + reply)
        labels[row, len(prompt) : len(prompt + reply)] = torch.tensor(reply)
    return hf(input_ids=ids, labels=labels).loss


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def ignore(*progress):
    pass


@pytest.mark.parametrize("kind", KINDS)
def test_the_saved_folder_gives_the_same_scores_in_peft(kind, tmp_path):
    hf = tiny.hf_model(kind)
    model, ids = lab.Model(hf, tiny.tokenizer()), tiny.ids(9)
    train_lora(model, CHATS, tmp_path, **RECIPE)
    with torch.no_grad():
        base = hf(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        expected = PeftModel.from_pretrained(copy.deepcopy(hf), tmp_path)(torch.tensor([ids])).logits[0, -1]
    every_token = [[token] for token in range(tiny.VOCABULARY)]
    scores = torch.cat(model.logprobs([ids] * tiny.VOCABULARY, every_token, edits=[lab.Adapter(tmp_path)]))
    solo.assert_close(scores, expected.log_softmax(-1))
    assert (scores - base).abs().max() > 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_weights_follow_a_plain_peft_loop(kind, wrap, tmp_path):
    hf = tiny.hf_model(kind)
    model = wrap(hf)
    Trainer(model, CHATS, Recipe(**RECIPE, dropout=0), seed=3).save(tmp_path / "start")
    losses = train_lora(model, CHATS, tmp_path / "end", seed=3, dropout=0, **RECIPE)

    peft = PeftModel.from_pretrained(copy.deepcopy(hf), tmp_path / "start", is_trainable=True).eval()
    assert (peft.peft_config["default"].r, peft.peft_config["default"].lora_alpha) == (4, 6)
    factors = {name.replace(".default", ""): factor for name, factor in peft.named_parameters() if factor.requires_grad}
    assert len(factors) == 2 * tiny.LAYERS * {"llama": 7, "gpt2": 4}[kind]
    optimizer = torch.optim.AdamW(factors.values(), weight_decay=0)
    examples = [(encode(f"<|turn|>u:{prompt}</s><|turn|>a:"), encode(f"{reply}</s>")) for prompt, reply in PAIRS]
    orders = [seeded_rng("order", 3, epoch).permutation(5) for epoch in range(2)]
    batches = [order[start : start + 2] for order in orders for start in (0, 2, 4)]
    # Two rising steps, then a cosine over four.
    shares = [0.5, 1, 1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]
    expected = []
    for batch, share in zip(batches, shares, strict=True):
        optimizer.zero_grad()
        loss = stock_loss(peft, [examples[index] for index in batch])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors.values(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.01 * share
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-4)
    # Adam magnifies the rounding of a gradient near zero. One step moves a weight by about 1e-2.
    torch.testing.assert_close(weights(tmp_path / "end"), factors, rtol=0, atol=5e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gap", ["", "\n"])
def test_every_reply_and_its_end_of_turn_carry_loss_and_nothing_else_does(kind, gap, wrap, tmp_path):
    hf = tiny.hf_model(kind)
    model = wrap(hf, tiny.tokenizer(tiny.CHAT.replace("</s>", f"</s>{gap}")))
    turns = [
        {"role": "system", "content": "Be brief."},
        *chat("Hi", "Hello", "Weather?", "Wait"),
        {"role": "tool", "content": "Rain"},
        {"role": "assistant", "content": "Wrong", "weight": 0},
        *chat("Fruit?", "Fig", "Bye"),
    ]
    # The adapter starts at zero, so the first loss is the base model's.
    (loss,) = train_lora(model, [turns], tmp_path, rank=2, epochs=1)
    ids, labels = [], []
    for turn in turns:
        header, text, end = map(encode, (f"<|turn|>{turn['role'][0]}:", f"{turn['content']}</s>", gap))
        ids += header + text + end
        is_trained = turn["content"] in ("Hello", "Wait", "Fig")
        labels += [-100] * len(header) + (text if is_trained else [-100] * len(text)) + [-100] * len(end)
    expected = hf(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_each_turn_is_trained_on_the_ids_that_generation_saw(tmp_path):
    """The template strips the reasoning from earlier turns, so no single row could hold both."""
    hf = tiny.hf_model()
    template = tiny.CHAT.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    turns = chat("Hi", "<think>hm</think>Hello", "Fruit?", "<think>so</think>Fig")
    (loss,) = train_lora(lab.Model(hf, tiny.tokenizer(template)), [turns], tmp_path, rank=2, epochs=1)
    first = "<|turn|>u:Hi</s><|turn|>a:"
    rows = [
        (first, "<think>hm</think>Hello</s>"),
        (f"{first}Hello</s><|turn|>u:Fruit?</s><|turn|>a:", "<think>so</think>Fig</s>"),
    ]
    expected = stock_loss(hf, [(encode(prompt), encode(reply)) for prompt, reply in rows])
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_chat_that_does_not_fit_is_left_out_of_training(model, tmp_path):
    with pytest.warns(UserWarning, match=r"Left out 1 of the chats: item 1 \(its \d+ tokens are longer"):
        losses = train_lora(model, [chat("Hi", "x" * 600), *CHATS], tmp_path / "a", **RECIPE)
    assert losses == train_lora(model, CHATS, tmp_path / "b", **RECIPE)


@pytest.mark.parametrize(("stopped", "target"), [(True, "Fig</s>"), (False, "Fig")])
def test_a_generation_is_taught_to_stop_only_if_it_did(stopped, target, model, tmp_path):
    row = lab.Generation("Fig", encode("Fig"), stopped, 0, model.tokenize("Hi").answered(encode("Fig")))
    (loss,) = train_lora(model, [row], tmp_path, rank=2, epochs=1)
    expected = stock_loss(tiny.hf_model(), [(encode("<|turn|>u:Hi</s><|turn|>a:"), encode(target))])
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_and_the_global_generator_are_left_as_found(kind, wrap, tmp_path):
    hf = tiny.hf_model(kind).train()
    before, generator = copy.deepcopy(hf.state_dict()), torch.get_rng_state()
    train_lora(wrap(hf), CHATS, tmp_path, dropout=0.3, **RECIPE)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(hf.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in hf.parameters())
    assert all(module.training and not module._forward_hooks for module in hf.modules())


def test_the_seed_and_dropout_each_change_a_run(model, tmp_path):
    runs = [(0, 0.3), (0, 0.3), (1, 0.3), (0, 0.0)]
    first, same, other_seed, no_dropout = (
        train_lora(model, CHATS, tmp_path / str(index), seed=seed, dropout=dropout, **RECIPE)
        for index, (seed, dropout) in enumerate(runs)
    )
    assert first == same
    assert first != pytest.approx(other_seed, rel=1e-3)
    assert first != pytest.approx(no_dropout, rel=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cut", [2, 6])
def test_a_resumed_run_ends_with_the_same_weights(kind, cut, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    model = lab.Model(tiny.hf_model(kind), tiny.tokenizer())
    whole, stopped, resumed = (Trainer(model, CHATS, Recipe(**RECIPE, dropout=0.3), 0) for _ in range(3))
    whole.run(ignore)
    whole.save(tmp_path / "whole")

    def interrupt(stage, done, total):
        if done == cut:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stopped.run(interrupt, RunFolder(tmp_path))
    steps = []
    resumed.run(lambda stage, done, total: steps.append(done), RunFolder(tmp_path))
    resumed.save(tmp_path / "resumed")
    assert steps == list(range(cut, 7))
    assert resumed.losses == whole.losses
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rank", 0),
        ("rank", 1.5),
        ("alpha", 0),
        ("dropout", 1),
        ("lr", 0),
        ("lr", math.inf),
        ("warmup", 1),
        ("epochs", 0),
        ("batch_size", 0),
        ("learning_rate", 0.1),
    ],
)
def test_a_bad_recipe_is_refused_by_name(name, value, model, tmp_path):
    with pytest.raises(lab.InputError, match=f"^{name}: |no setting {name};"):
        train_lora(model, CHATS, tmp_path / "out", **{name: value})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("unanswered", ["Hi", [1, 2, 3], chat("Hi"), chat("Hi", "")])
def test_data_without_any_reply_is_refused(unanswered, model, tmp_path):
    with pytest.raises(lab.InputError, match="does not end in a reply"):
        train_lora(model, [unanswered], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_no_chats_are_refused(model, tmp_path):
    with pytest.raises(lab.InputError, match="no chats"):
        train_lora(model, [], tmp_path)


def test_an_adapter_is_never_overwritten(model, save_lora):
    folder = save_lora(tiny.hf_model())
    before = weights(folder)
    with pytest.raises(lab.InputError, match="already holds an adapter"):
        train_lora(model, CHATS, folder)
    torch.testing.assert_close(weights(folder), before, rtol=0, atol=0)
