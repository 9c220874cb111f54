"""Against a real SAE of sae-lens, which `make test-extras` installs."""

import sys

import pytest
import torch

import lab
from tests import solo, tiny


@pytest.fixture
def saved(tmp_path):
    sae_lens = pytest.importorskip("sae_lens")

    def save(hook="blocks.1.hook_resid_post", **metadata):
        about = sae_lens.saes.sae.SAEMetadata(hook_name=hook, **metadata)
        sae = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(tiny.WIDTH, 64, metadata=about))
        for seed, weight in enumerate(sae.parameters()):
            weight.data = tiny.vector(seed, weight.numel()).view(weight.shape)
        sae.save_model(tmp_path)
        return sae, lab.SAE(tmp_path)

    return save


def test_features_match_the_closed_form_on_the_stock_models_activations(saved, model):
    weights, sae = saved()
    hidden = solo.forward(model.hf_model, tiny.ids(6))[1][1]
    expected = torch.relu((hidden - weights.b_dec) @ weights.W_enc + weights.b_enc)
    torch.testing.assert_close(sae.encode(model.capture([tiny.ids(6)]))[0], expected[-1], atol=1e-3, rtol=1e-4)
    (tokens,) = sae.features(model, [tiny.ids(6)], top=3)
    assert [[feature.number for feature in token] for token in tokens] == expected.topk(3).indices.tolist()


def test_a_features_direction_steers_and_is_nearest_to_itself(saved, model):
    weights, sae = saved()
    assert sae.nearest(3 * sae.direction(9))[0] == (9, pytest.approx(1))
    plain, steered = model.capture([tiny.ids(6)] * 2, [1], edits=[[], [sae.direction(9).steer(scale=4)]])[1]
    solo.assert_close(steered - plain, 4 * weights.W_dec[9].detach())
    with pytest.raises(lab.InputError, match="width is 5, but the SAE's is 32"):
        sae.nearest(lab.Direction({1: torch.ones(5)}))


@pytest.mark.parametrize(
    ("hook", "place"),
    [
        ("blocks.2.hook_resid_pre", ("residual", 1)),
        ("blocks.0.hook_mlp_out", ("mlp", 0)),
        ("model.layers.2", ("residual", 2)),
    ],
)
def test_hook_names_become_our_layers(saved, hook, place):
    sae = saved(hook)[1]
    assert (sae.site, sae.layer) == place


def test_an_sae_of_a_centred_stream_ignores_the_mean(saved):
    sae = saved(model_from_pretrained_kwargs={"center_writing_weights": True})[1]
    torch.testing.assert_close(sae.encode(tiny.vector(0) + 3), sae.encode(tiny.vector(0)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("hook", ["blocks.0.hook_resid_pre", "blocks.1.attn.hook_z", None])
def test_a_site_that_is_not_ours_is_named(saved, hook):
    with pytest.raises(lab.InputError, match="site"):
        saved(hook)


def test_a_missing_extra_gives_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    with pytest.raises(lab.InputError, match=r'pip install "\.\[sae\]"'):
        lab.SAE(tmp_path)
