"""Capture to disk."""

import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import lab
from lab.hooks.storage import shards
from tests import solo, tiny
from tests.hooks import watch

PROMPTS = [tiny.ids(3 + seed % 7, seed) for seed in range(23)]
STEER = lab.Steer(tiny.vector(0), 0)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "_MAX_SHARD_BYTES", 5 * 2 * tiny.WIDTH * 4)


@pytest.mark.parametrize("at", ["mean_prompt", "all"])
def test_stored_activations_equal_solo_runs_in_the_prompts_order(model, tmp_path, at):
    model.capture(PROMPTS, [0, -1], at, [STEER], out=tmp_path)
    stored = lab.read_activations(tmp_path)
    assert (list(stored), -1 in stored, 1 in stored) == ([0, 2], True, False)
    assert len(list(stored.shards(0))) >= 5
    for prompt, row in zip(PROMPTS, stored[-1], strict=True):
        expected = solo.forward(model.hf_model, prompt, [STEER])[1][2]
        solo.assert_close(row, expected if at == "all" else expected.mean(0))
    with pytest.raises(KeyError):
        stored[1]


def test_a_shard_opens_with_safetensors_alone(model, tmp_path):
    stored = model.capture(PROMPTS, [0, 2], out=tmp_path)
    assert torch.equal(load_file(tmp_path / "shard-00001.safetensors")["layer.2"], stored[2][5:10])
    assert json.loads((tmp_path / "result.json").read_text())["shard_rows"] == [5, 5, 5, 5, 3]


def test_no_shard_stays_in_memory(model, tmp_path):
    def count(*_):
        alive.append(sum(type(item) is torch.Tensor and item.shape[-1:] == (tiny.WIDTH,) for item in gc.get_objects()))

    alive = []
    with model.hf_model.get_input_embeddings().register_forward_hook(watch.observer(count)):
        model.capture(PROMPTS[:15], [0, 2], out=tmp_path)
    assert len(alive) == 3
    assert len(set(alive)) == 1


def test_a_resume_writes_only_the_missing_shards(model, tmp_path):
    whole = model.capture(PROMPTS, [0, 2], out=tmp_path)[2]
    for name in ("result.json", "shard-00003.safetensors"):
        (tmp_path / name).unlink()
    with pytest.raises(lab.InputError, match="has not finished"):
        lab.read_activations(tmp_path)
    passes = []
    with model.hf_model.get_input_embeddings().register_forward_hook(watch.observer(lambda *_: passes.append(1))):
        assert torch.equal(model.capture(PROMPTS, [0, 2], out=tmp_path)[2], whole)
    assert len(passes) == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"prompts": PROMPTS[::-1]}, "prompts differ"),
        ({"at": "all"}, "at was"),
        ({"edits": [lab.Steer(tiny.vector(1), 0)]}, "edits differ"),
        ({"edits": [lab.Steer(tiny.vector(0), 1)]}, "edits differ"),
        ({"edits": [STEER, lab.WeightNoise(0.1)]}, "edits differ"),
    ],
)
def test_another_capture_into_the_same_folder_is_refused(model, tmp_path, change, named):
    same = {"prompts": PROMPTS, "layers": [2], "edits": [STEER], "out": tmp_path}
    model.capture(**same)
    with pytest.raises(lab.InputError, match=named):
        model.capture(**same | change)


def test_an_adapter_that_changed_under_its_name_never_gives_stale_shards(model, save_lora, tmp_path):
    edits = [lab.Adapter(save_lora(model.hf_model))]
    for _ in range(2):
        model.capture(PROMPTS[:2], edits=edits, out=tmp_path / "run")
    shutil.rmtree(tmp_path / "lora")
    save_lora(model.hf_model, seed=1)
    with pytest.raises(lab.InputError, match="edits differ"):
        model.capture(PROMPTS[:2], edits=edits, out=tmp_path / "run")


def test_a_damaged_shard_is_named(model, tmp_path):
    stored = model.capture(PROMPTS, [0, 2], out=tmp_path)
    (tmp_path / "shard-00002.safetensors").write_bytes(b"cut")
    with pytest.raises(lab.InputError, match="shard-00002"):
        stored[0]


def test_no_prompts_give_an_empty_tensor(model, tmp_path):
    assert model.capture([], [0], out=tmp_path)[0].shape == (0, tiny.WIDTH)
