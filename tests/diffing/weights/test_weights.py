"""`lab.weights` against dense differences from PEFT's own merge."""

import copy
import csv
import json
import tracemalloc

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file, save_file
from scipy.linalg import subspace_angles

import lab
from lab.diffing.weights import decomposition, weight_files
from tests import tiny
from tests.notebook import shown

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp.*": 6},
    "alpha_pattern": {"up_proj": 3, "0.self_attn.k_proj": 9},
}
VARIANTS = {
    "plain": ("llama", {}, False),
    "rslora": ("llama", {"use_rslora": True, "lora_alpha": 5}, False),
    "patterns": ("llama", PATTERNS, False),
    "rslora patterns": ("llama", PATTERNS | {"use_rslora": True}, False),
    "dora": ("llama", {"use_dora": True}, True),
    "gpt2": ("gpt2", {}, False),
    "gpt2 with a base": ("gpt2", {}, True),
    "gpt2 dora": ("gpt2", {"use_dora": True}, True),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}, False),
    "embedding dora": ("llama", {"target_modules": ["embed_tokens", "o_proj"], "use_dora": True}, True),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "norm"]}, True),
    "biases": ("qwen2", {"bias": "all"}, True),
}


def rewrite(file, change):
    save_file(change(load_file(file)), file, metadata={"format": "pt"})


def trained(save_lora, hf, name, seed, **settings):
    """What starts as a copy or a norm is moved too, as training would."""
    folder, draws = save_lora(hf, name, seed, **settings), torch.Generator().manual_seed(seed)

    def moved(key, tensor):
        frozen = ("lora_" in key and "magnitude" not in key) or key.endswith("base_layer.weight")
        return tensor if frozen else tensor + 0.1 * torch.randn(tensor.shape, generator=draws)

    rewrite(folder / "adapter_model.safetensors", lambda own: {key: moved(key, t) for key, t in own.items()})
    return folder


def merged(hf, folder):
    return PeftModel.from_pretrained(copy.deepcopy(hf), folder).merge_and_unload()


def deltas(hf, tuned):
    """[outputs, inputs] by the module's name."""
    before, found = hf.state_dict(), {}
    for name, after in tuned.state_dict().items():
        delta = (after.double() - before[name].double()).reshape(len(after), -1).numpy()
        flipped = type(hf.get_submodule(name.rpartition(".")[0])).__name__ in ("Conv1D", "Embedding") and after.ndim > 1
        if delta.any():
            found[name.removesuffix(".weight").split(".", 1)[-1] if "lm_head" not in name else "lm_head"] = (
                delta.T if flipped else delta
            )
    return found


def inner(first, second):
    return sum(np.vdot(first[name], second[name]) for name in first if name in second)


def saved(hf, folder, **options):
    hf.save_pretrained(folder, **options)
    return folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(weight_files, "_ENTRIES_PER_BLOCK", 700)


@pytest.mark.parametrize("variant", VARIANTS)
def test_figures_equal_those_of_the_dense_merge(variant, save_lora, tmp_path):
    kind, settings, with_base = VARIANTS[variant]
    hf = tiny.hf_model(kind)
    folders = [trained(save_lora, hf, name, seed, **settings) for seed, name in enumerate("ab")]
    first, second = (deltas(hf, merged(hf, folder)) for folder in folders)
    result = lab.weights(folders, tmp_path / "run", base=saved(hf, tmp_path / "base") if with_base else None, top=2)
    norms = [inner(own, own) ** 0.5 for own in (first, second)]
    assert result.norm == pytest.approx(norms, rel=1e-5)
    assert result.cosine[0][1] == pytest.approx(inner(first, second) / np.prod(norms), abs=1e-6)
    spectra, angles = (load_arrays(tmp_path / f"run/{name}.safetensors") for name in ("spectra", "angles"))
    rows = {row["tensor"]: row for row in csv.DictReader((tmp_path / "run/tensors.csv").open()) if row["change"] == "a"}
    assert rows.keys() == first.keys()
    overlaps = []
    for name in first:
        (u, values, v), (other_u, _, other_v) = (np.linalg.svd(own[name]) for own in (first, second))
        values = values[values > 1e-5 * values[0]]
        assert spectra[f"0.{name}"][: len(values)] == pytest.approx(values, rel=1e-4, abs=1e-5)
        shares = values / values.sum()
        assert float(rows[name]["effective_rank"]) == pytest.approx(np.exp(-shares @ np.log(shares)), rel=1e-3)
        if min(first[name].shape) > 1:
            expected = [subspace_angles(a[:, :2], b[:, :2])[::-1] for a, b in ((u, other_u), (v.T, other_v.T))]
            assert angles[name][:, 0] == pytest.approx(np.degrees(expected), abs=0.02)
            overlaps.append((np.cos(expected) ** 2).mean(1))
    assert (result.pairs[0].output_overlap, result.pairs[0].input_overlap) == pytest.approx(
        np.mean(overlaps, 0), abs=1e-4
    )
    in_layer = {name: delta for name, delta in first.items() if ".1." in name}
    assert result.changes[0].by_layer[1] == pytest.approx(inner(in_layer, in_layer) ** 0.5, rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_merged_checkpoint_is_its_adapter(kind, save_lora, tmp_path):
    hf = tiny.hf_model(kind, tie_word_embeddings=True)
    adapter, base = save_lora(hf), saved(hf, tmp_path / "base")
    tuned = saved(merged(hf, adapter), tmp_path / "tuned", max_shard_size="20KB")
    # As GPT-2 is published: no wrapper's name, and with a mask. Some tools also save the tied head.
    embedding = {"lm_head.weight": hf.lm_head.weight.detach().clone(), "h.0.attn.bias": torch.ones(4, 4).bool()}
    rewrite(base / "model.safetensors", lambda own: {k.split(".", 1)[1]: t for k, t in own.items()} | embedding)
    result = lab.weights([adapter, tuned, base], base=base, top=4)
    assert len(list(tuned.glob("*.safetensors"))) > 2
    assert result.norm == pytest.approx([result.norm[0], result.norm[0], 0], rel=1e-5)
    assert result.cosine[0] == [pytest.approx(1), pytest.approx(1), None]
    assert (result.pairs[0].output_overlap, result.pairs[0].input_overlap) == pytest.approx((1, 1))
    assert "base changes nothing" in result.notes[0]


def test_a_tied_head_counts_once_and_an_untied_one_must_be_there(save_lora, tmp_path):
    hf, settings = (
        tiny.hf_model(tie_word_embeddings=True),
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    )
    adapter, base = save_lora(hf, target_modules=["q_proj"], **settings), saved(hf, tmp_path / "base")
    rewrite(adapter / "adapter_model.safetensors", lambda own: {name: 1.5 * tensor for name, tensor in own.items()})
    result = lab.weights([adapter, saved(merged(hf, adapter), tmp_path / "merged")], base=base)
    assert (result.norm[0], result.cosine[0][1]) == pytest.approx((result.norm[1], 1))
    assert "changes them apart" in lab.weights([save_lora(hf, "head", target_modules=["lm_head"])], base=base).notes[0]
    with pytest.raises(lab.InputError, match="lacks lm_head"):
        lab.weights(
            [saved(tiny.hf_model().model, tmp_path / "headless")], base=saved(tiny.hf_model(), tmp_path / "untied")
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_full_fine_tunes_in_half_precision(dtype, tmp_path):
    models = [tiny.hf_model("mixtral", seed).to(dtype) for seed in range(3)]
    base, *tuned = (saved(hf, tmp_path / str(n)) for n, hf in enumerate(models))
    first, second = (deltas(models[0], hf) for hf in models[1:])
    result = lab.weights(tuned, base=base)
    assert result.norm == pytest.approx([inner(own, own) ** 0.5 for own in (first, second)], rel=1e-12)
    assert result.cosine[0][1] == pytest.approx(inner(first, second) / np.prod(result.norm), rel=1e-12)


def write_checkpoint(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_checkpoints_are_streamed_and_wide_ones_sketched(tmp_path, monkeypatch):
    monkeypatch.setattr(decomposition, "MAX_EXACT_WIDTH", 100)
    monkeypatch.setattr(weight_files, "_ENTRIES_PER_BLOCK", 20_000)
    draws, names = torch.Generator().manual_seed(0), [f"layers.{n}.mlp.up_proj.weight" for n in range(16)]
    before = {name: torch.randn(1200, 600, generator=draws) for name in names}
    spike = torch.randn(1200, 3, generator=draws) @ torch.randn(3, 600, generator=draws)
    after = {name: own + spike + torch.randn(1200, 600, generator=draws) for name, own in before.items()}
    base, tuned = write_checkpoint(tmp_path / "base", before), write_checkpoint(tmp_path / "tuned", after)
    tracemalloc.start()
    result = lab.weights([tuned], tmp_path / "run", base=base)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * spike.nbytes
    exact, found = (
        torch.linalg.svdvals(after[names[0]] - before[names[0]]),
        load_arrays(tmp_path / "run/spectra.safetensors"),
    )
    assert found["0.layers.0.mlp.up_proj"][:3] == pytest.approx(exact[:3].numpy(), rel=1e-5)
    assert found["0.layers.0.mlp.up_proj"] == pytest.approx(exact[:64].numpy(), rel=0.06)
    assert result.changes[0].largest[0].effective_rank is None and "are estimates" in result.notes[0]


def write_lora(folder, down, up, **config):
    folder.mkdir()
    tensors = {
        f"base_model.model.layers.0.o_proj.lora_{side}.weight": t for side, t in zip("AB", (down, up), strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": len(down), "lora_alpha": len(down)} | config
    (folder / "adapter_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize("shared", [False, True])
def test_the_nulls_hold_for_unrelated_adapters(shared, tmp_path):
    draws = torch.Generator().manual_seed(0)
    start = torch.randn(8, 200, generator=draws)
    downs = [start if shared else torch.randn(8, 200, generator=draws) for _ in range(60)]
    ups = [torch.randn(50, 200, generator=draws) @ down.T for down in downs]
    folders = [write_lora(tmp_path / str(n), *factors) for n, factors in enumerate(zip(downs, ups, strict=True))]
    pairs = lab.weights(folders, top=2).pairs
    mean = {name: np.mean([getattr(pair, name) for pair in pairs]) for name in list(dict(pairs[0]))[2:]}
    assert np.std([pair.cosine / pair.cosine_null for pair in pairs]) == pytest.approx(1, abs=0.06)
    assert mean["output_overlap"] == pytest.approx(mean["output_chance"], rel=0.08) == pytest.approx(2 / 50, rel=0.08)
    assert (mean["input_overlap"] > 10 * mean["input_chance"]) == shared
    assert mean["input_overlap"] == pytest.approx(mean["input_shared_start"], rel=0.15)
    assert mean["input_leading_overlap"] == pytest.approx(mean["input_overlap"])


def test_lopsided_repeated_and_empty_factors(tmp_path):
    down, up = (
        torch.stack([tiny.vector(n) for n in (0, 1, 1, 2)]),
        torch.stack([tiny.vector(n) for n in range(4, 8)], 1),
    )
    down[0] *= 1e-9
    up[:, 0] *= 1e9
    up[:, 3] = 0
    folders = [
        write_lora(tmp_path / "odd", down, up.contiguous()),
        write_lora(tmp_path / "untrained", down, torch.zeros(32, 4)),
    ]
    result = lab.weights(folders, tmp_path / "run")
    expected = torch.linalg.svdvals(up.double() @ down.double())[:2]
    assert load_arrays(tmp_path / "run/spectra.safetensors")["0.layers.0.o_proj"] == pytest.approx(expected.numpy())
    assert (result.norm[1], result.cosine[0][1]) == (0, None)
    assert lab.report(tmp_path / "run").is_file()
    assert "untrained changes nothing" in shown(result, tmp_path / "run")


def test_a_known_direction_is_found_in_the_top_vector(tmp_path):
    up = torch.stack([9 * tiny.vector(0), 0.01 * tiny.vector(1)], 1).contiguous()
    folder = write_lora(tmp_path / "a", torch.eye(2, 32), up)
    with pytest.raises(lab.InputError, match="has width 7, but the model's is 32"):
        lab.weights([folder], directions={"narrow": lab.Direction({0: torch.ones(7)})})
    found = lab.weights([folder], directions={str(n): lab.Direction({0: tiny.vector(n)}) for n in (0, 5)}).alignments
    assert (found[0].first_cosine, found[0].share, found[0].chance) == pytest.approx((1, 1, 2 / 32), abs=1e-5)
    assert found[1].first_cosine == pytest.approx(
        abs(torch.cosine_similarity(tiny.vector(0), tiny.vector(5), 0).item()), abs=1e-3
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4 may alter the base"),
        ({"peft_type": "IA3"}, "type IA3"),
        ({"lora_bias": True}, "lora_bias is not supported"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"r": 3}, "of rank 3"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(config, cause, tmp_path):
    with pytest.raises(lab.InputError, match=cause):
        lab.weights([write_lora(tmp_path / "a", torch.ones(2, 4), torch.ones(4, 2), **config)])


def test_faulty_files_are_refused_by_name(save_lora, tmp_path):
    hf, one = tiny.hf_model(), torch.ones(2, 2)
    base = write_checkpoint(tmp_path / "base", {"a": one, "b": one.clone()})
    cases = {
        "give --base": ([save_lora(hf, "dora", use_dora=True)], None),
        "holds all of": ([save_lora(hf, "head", modules_to_save=["lm_head"])], None),
        "is a full checkpoint": ([base], None),
        "has no layers": ([save_lora(hf)], base),
        "different models": ([tmp_path / "lora", save_lora(tiny.hf_model(intermediate_size=8), "narrow")], None),
        "lacks b": ([write_checkpoint(tmp_path / "fewer", {"a": one})], base),
        "has no b": ([base], tmp_path / "fewer"),
        r"\[3, 2\], but \[2, 2\]": ([write_checkpoint(tmp_path / "grown", {"a": torch.ones(3, 2), "b": one})], base),
        "U8; quantised": ([write_checkpoint(tmp_path / "bytes", {"a": one.byte(), "b": one})], base),
        "b holds NaN": ([write_checkpoint(tmp_path / "nan", {"a": one, "b": one * torch.nan})], base),
        "not a whole safetensors": ([cut := save_lora(hf, "cut")], None),
        "lora_E is of no kind": ([stray := save_lora(hf, "stray")], None),
        "holds neither": ([tmp_path], None),
    }
    (file := cut / "adapter_model.safetensors").write_bytes(file.read_bytes()[:-4])
    rewrite(stray / "adapter_model.safetensors", lambda own: own | {"base_model.model.x.lora_E": one})
    for cause, (folders, of) in cases.items():
        with pytest.raises(lab.InputError, match=cause):
            lab.weights(folders, base=of)
