"""Every method of patching against plain hooks and autograd on stock tiny models."""

from functools import cache, partial

import numpy as np
import pytest
import torch

import lab
from lab.circuits import exact, grid
from tests import stock_sites, tiny
from tests.circuits import stock_patching as stock
from tests.circuits.stock_patching import CLEAN, CORRUPT
from tests.hooks.watch import observer, tokens_through

METRIC = lab.LogitDiff(stock.CORRECT, stock.INCORRECT)
SITES = ["head", "query", "key", "value", "residual", "attention", "mlp", "neuron", "embedding"]
close = partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4)
hf_model = cache(tiny.hf_model)


@cache
def stock_effects(kind, site):
    return stock.exact(hf_model(kind), site)


@pytest.mark.parametrize("site", SITES)
def test_exact_patching_equals_plain_hooks(site, wrap):
    result = lab.patch(wrap(hf_model("llama")), CLEAN, CORRUPT, METRIC, site)
    close(result.effects, stock_effects("llama", site))
    assert np.abs(result.effects).max() > 0.05


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("site", ["head", "residual"])
def test_other_families_equal_plain_hooks(kind, site):
    result = lab.patch(lab.Model(hf_model(kind)), CLEAN, CORRUPT, METRIC, site)
    close(result.effects, stock_effects(kind, site))


def test_the_stream_between_attention_and_mlp_is_patched_whole():
    """In the last layer, the last token's stream alone decides the logits."""
    effects = lab.patch(lab.Model(hf_model("llama")), CLEAN, CORRUPT, METRIC, "residual_mid").effects
    close(effects[-1], [0, 0, 0, 0, 0, 1])
    close(effects, stock_effects("llama", "residual"))  # The MLP acts on each token alone.


def test_noising_patches_the_clean_run_and_a_function_serves_as_metric(model):
    def metric(logits, index):
        return torch.stack([stock.metric(row, number) for row, number in zip(logits, index, strict=True)])

    result = lab.patch(model, CLEAN, CORRUPT, metric, direction="noise")
    close(result.effects, stock.exact(model.hf_model, "head", bases=CLEAN, sources=CORRUPT))
    close([pair.clean_metric for pair in result.pairs], [stock.measure(model.hf_model, CLEAN[n], n) for n in range(3)])


@pytest.mark.parametrize("site", ["head", "key", "residual", "neuron"])
def test_attribution_equals_autograd_and_checks_the_ten_largest_cells(site, wrap):
    hf = hf_model("llama")

    @cache
    def linearised(number, layer):
        return stock_sites.activation_and_gradient(
            hf, CORRUPT[number], site, layer, partial(stock.metric, number=number)
        )

    def change(number, layer, column, values):
        before, gradient = linearised(number, layer)
        return float((gradient * (values - before))[stock.cell_index(site, column)].sum())

    result = lab.patch(wrap(hf), CLEAN, CORRUPT, METRIC, site, "attribution")
    close(result.effects, stock.effects(hf, site, change))
    checked = [cell for cell in result.cells if cell.exact is not None]
    assert sorted(cell.name for cell in checked) == sorted(cell.name for cell in result.top(10))
    close([cell.exact for cell in checked], [stock_effects("llama", site)[c.layer, c.column] for c in checked])


def stock_path_effects(hf, site, to):
    @cache
    def freeze(number, frozen_site, layer):
        return stock.overwrite(frozen_site, layer, stock.read(hf, CORRUPT[number], frozen_site, layer))

    def change(number, layer, column, values):
        ids = CORRUPT[number]
        frozen = [(name, later) for later in range(layer + 1, tiny.LAYERS) for name in ("attention", "mlp")]
        frozen += {"mlp": [], "embedding": [("attention", 0), ("mlp", 0)]}.get(site, [("mlp", layer)])
        changes = [stock.overwrite(site, layer, values, stock.cell_index(site, column))]
        changes += [freeze(number, *point) for point in frozen]
        if to != "logits":
            changes = [
                stock.overwrite(name, at, stock.read(hf, ids, name, at, changes), (slice(None), head))
                for at, head, name in to
            ]
            # A receiver that the sender does not reach is left to follow the receivers below it.
            changes = [change for change in changes if change[1] > layer or site == "embedding"]
        return stock.measure(hf, ids, number, changes) - stock.measure(hf, ids, number)

    return stock.effects(hf, site, change)


@pytest.mark.parametrize(
    ("site", "to"),
    [
        ("head", "logits"),
        ("value", "logits"),
        ("mlp", "logits"),
        ("head", [(2, 3, "query"), (2, 1, "query"), (1, 1, "value"), (2, 0, "key")]),
        ("embedding", [(0, 1, "key"), (2, 0, "value")]),
    ],
)
def test_path_patching_equals_plain_hooks(site, to, wrap):
    hf = hf_model("llama")
    result = lab.patch(wrap(hf), CLEAN, CORRUPT, METRIC, site, to=to)
    close(result.effects, stock_path_effects(hf, site, to))
    assert np.abs(result.effects).max() > 0.01
    assert np.abs(result.effects - stock_effects("llama", site)).max() > 0.01


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_path_patching_in_other_families(kind):
    to = [(2, 1, "value")]
    result = lab.patch(lab.Model(hf_model(kind)), CLEAN, CORRUPT, METRIC, to=to)
    close(result.effects, stock_path_effects(hf_model(kind), "head", to))


def test_pairs_of_unequal_length_are_patched_by_head_at_the_last_token(model):
    hf = model.hf_model
    corrupt = [CORRUPT[0], [7, 7, *CORRUPT[1]], CORRUPT[2]]

    def change(number, layer, head, values):
        patch = stock.overwrite("head", layer, values, (-1, head))
        return stock.measure(hf, corrupt[number], number, [patch]) - stock.measure(hf, corrupt[number], number)

    result = lab.patch(model, CLEAN, corrupt, METRIC)
    close(result.effects, stock.effects(hf, "head", change, bases=corrupt))
    assert "only at the last token, because pair 2 has 6 clean tokens and 8" in result.notes[0]
    with pytest.raises(lab.InputError, match="pair 2 has 6 clean tokens and 8 corrupt tokens"):
        lab.patch(model, CLEAN, corrupt, METRIC, "residual")


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_named_spans_line_up_at_their_ends(method):
    hf = hf_model("llama")
    model = lab.Model(hf, tiny.tokenizer(template=None))
    clean = ["to Rome, ok", "at Bern, ok"]
    corrupt = ["to Ulm, ok", "at Berlin, ok"]
    spans = {"city": [("Rome", "Ulm"), ("Bern", "Berlin")], "start": range(2), "last": -1}
    in_corrupt = [[[3, 4, 5], [0, 1], [9]], [[5, 6, 7, 8], [0, 1], [12]]]
    in_clean = [[[4, 5, 6], [0, 1], [10]], [[3, 4, 5, 6], [0, 1], [10]]]
    bases, sources = ([model.tokenize(text).ids for text in texts] for texts in (corrupt, clean))

    def change(number, layer, span, values):
        patch = stock.overwrite("residual", layer, values, in_corrupt[number][span], in_clean[number][span])
        return stock.measure(hf, bases[number], number, [patch]) - stock.measure(hf, bases[number], number)

    metric = lab.LogitDiff(stock.CORRECT[:2], stock.INCORRECT[:2])
    result = lab.patch(model, clean, corrupt, metric, "residual", method, spans=spans)
    found = result.effects if method == "exact" else np.reshape([cell.exact for cell in result.cells], (3, 3))
    close(found, stock.effects(hf, "residual", change, bases, sources, n_columns=3))
    assert result.columns == ["city", "start", "last"]


def test_a_layer_without_the_site_is_missing_and_not_zero():
    hf = hf_model("lfm2")
    result = lab.patch(lab.Model(hf), CLEAN, CORRUPT, METRIC)
    assert np.isnan(result.effects[[0, 2]]).all()
    assert "The head site is missing in layers 0, 2" in result.notes[-1]
    gap = result.clean.value - result.corrupt.value
    changes = [
        stock.measure(hf, ids, n, [stock.overwrite("head", 1, stock.read(hf, CLEAN[n], "head", 1), (slice(None), 2))])
        for n, ids in enumerate(CORRUPT)
    ]
    close(result.effects[1, 2], (np.mean(changes) - result.corrupt.value) / gap)
    with pytest.raises(lab.InputError, match=r"has to freeze every attention and MLP .* block 2"):
        lab.patch(lab.Model(hf), CLEAN, CORRUPT, METRIC, to="logits")


def test_top_ranks_by_size_within_a_sign(model):
    result = lab.patch(model, CLEAN, CORRUPT, METRIC)
    ordered = np.sort(stock_effects("llama", "head"), axis=None)
    close([cell.effect.value for cell in result.top(2, sign=1)], ordered[::-1][:2])
    close([cell.effect.value for cell in result.top(99, sign=-1)], ordered[ordered < 0])


def test_some_layers_keep_their_rows(model):
    effects = lab.patch(model, CLEAN, CORRUPT, METRIC, layers=[-1, 0]).effects
    close(effects[[0, 2]], stock_effects("llama", "head")[[0, 2]])
    assert np.isnan(effects[1]).all()


@pytest.mark.parametrize("options", [{}, {"to": [(2, 0, "value")]}, {"method": "attribution"}])
def test_small_chunks_give_the_same_effects(options, model, monkeypatch):
    whole = lab.patch(model, CLEAN, CORRUPT, METRIC, **options)
    monkeypatch.setattr(exact, "_MAX_ROWS_PER_CALL", 5)
    monkeypatch.setattr(grid, "_MAX_PROMPTS_AT_ONCE", 2)
    monkeypatch.setattr("lab.circuits.paths._MAX_RECORDED_TOKENS", 12)
    close(lab.patch(model, CLEAN, CORRUPT, METRIC, **options).effects, whole.effects)


def test_nothing_below_or_before_a_patch_is_computed_again(model):
    clean = [tiny.ids(20)]
    corrupt = [[*clean[0][:17], 0, *clean[0][18:]]]
    metric = lab.LogitDiff(3, 9)
    lab.patch(model, clean, corrupt, metric, layers=[1])  # The model looks at its own sites once.
    with tokens_through(model.hf_model) as counts:
        lab.patch(model, clean, corrupt, metric, layers=[1])
    # Both prompts are measured, the clean one is recorded, and then the rows of the four heads run together.
    unpatched = (17 + 2 * 3) + 20
    assert counts[0] == unpatched + 20
    assert counts[1] == unpatched + 17 + 4 * 3


def test_the_largest_batch_does_not_grow_with_the_number_of_cells(monkeypatch):
    monkeypatch.setattr(exact, "_MAX_ROWS_PER_CALL", 8)

    def largest_batch(n_layers):
        hf = tiny.hf_model(num_hidden_layers=n_layers)
        model = lab.Model(hf)
        model.site_shape("head", 0)
        sizes = []
        hf.model.layers[-1].register_forward_pre_hook(observer(lambda _, args: sizes.append(args[0].shape[1])))
        lab.patch(model, CLEAN[1:2], CORRUPT[1:2], lab.LogitDiff(3, 9))
        return max(sizes)

    assert largest_batch(3) == largest_batch(9) == 8 * 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupt": CLEAN}, "on both the clean and the corrupt prompts"),
        ({"clean": CLEAN[:1] + CORRUPT[:1], "corrupt": CORRUPT[:1] + CLEAN[:1], "metric": lab.LogitDiff(3, 9)}, "both"),
        ({"corrupt": CORRUPT[:2]}, "3 clean prompts but 2 corrupt"),
        ({"clean": [], "corrupt": []}, "there are no clean prompts"),
        ({"clean": "Hello"}, "put a single one in brackets"),
        ({"metric": lab.LogitDiff("Mary", "J")}, "'Mary' is 4 tokens"),
        ({"metric": lab.LogitDiff([1, 2], 3)}, "lists 2 tokens"),
        ({"metric": lambda logits, index: logits[:, 0] * torch.nan}, "pair 1: the metric is NaN"),
        ({"metric": lab.LogitDiff(torch.arange(4), 3)}, "lists 4 tokens"),
        ({"site": "pattern"}, "read only"),
        ({"site": "heads"}, "site: Input should be"),
        ({"layers": [3]}, "layer 3 is out of range"),
        ({"to": [(2, 2, "key")]}, "no receiver 2.2: that layer has key heads 0 to 1"),
        ({"to": [(0, 0, "query")]}, "no sender comes before"),
        ({"to": (2, 0, "query")}, "a list of receivers such as"),
        ({"to": []}, "to is empty"),
        ({"to": "logits", "method": "attribution"}, "always exact"),
        ({"spans": {"a": [0, 1]}}, "lists 2 places, but there are 3 pairs"),
        ({"spans": {"a": 6}}, "pair 1 of 3: the span 'a' in the clean prompt is 6"),
        ({"spans": {"a": "Mary"}}, "'Mary' does not occur"),
        ({"clean": ["x-x"] * 3, "corrupt": ["x+x"] * 3, "spans": {"a": "x"}}, "occurs more than once"),
        ({"clean": [*CLEAN[:2], [1]], "corrupt": [*CORRUPT[:2], [2]], "site": "mlp"}, "pair 3 has 1 tokens and pair 1"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(changes, message, model, tmp_path):
    arguments = {"clean": CLEAN, "corrupt": CORRUPT, "metric": METRIC} | changes
    with pytest.raises(lab.InputError, match=message):
        lab.patch(model, **arguments, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_site_that_no_layer_has_is_refused():
    with pytest.raises(lab.InputError, match="has no neuron site"):
        lab.patch(lab.Model(hf_model("mixtral")), CLEAN, CORRUPT, METRIC, "neuron")
