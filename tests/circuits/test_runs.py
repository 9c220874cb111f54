"""Run folders, displays and intervals of patching and attribution."""

import base64
from xml.etree import ElementTree

import numpy as np
import pytest
from safetensors.numpy import load_file

import lab
from lab.circuits import grid, studies
from tests import thinkers, tiny
from tests.circuits import stock_patching as stock
from tests.circuits.stock_patching import CLEAN, CORRUPT
from tests.notebook import Fragment, shown
from tests.reports.test_text_stays_text import Page

METRIC = lab.LogitDiff(stock.CORRECT, stock.INCORRECT)
MARKUP = "$x^{2$ <script>&\x1b\n\u202e日本"


def labels(source):
    """The texts in a picture, which must be well-formed XML."""
    picture = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
    return [element.text for element in picture.iter("{http://www.w3.org/2000/svg}text")]


def with_markup_token():
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.add_tokens([MARKUP])
    return lab.Model(tiny.hf_model(vocab_size=tiny.VOCABULARY + 1), tokenizer)


def test_a_folder_holds_the_result_and_each_pairs_changes(model, tmp_path):
    result = lab.patch(model, CLEAN, CORRUPT, METRIC, method="attribution", out=tmp_path)
    assert f"Patching head {result.top(1)[0].name} has the largest effect" in shown(result, tmp_path)
    assert lab.read_result(tmp_path) == result
    changes = load_file(tmp_path / "changes.safetensors")["changes"]
    gap = result.clean.value - result.corrupt.value
    np.testing.assert_allclose(changes.mean(axis=1) / gap, result.effects.flatten())
    assert result.to_frame().exact.notna().sum() == 10


def test_cells_that_tie_are_not_ranked(model):
    """Only the last token differs, so it carries the whole effect in every layer."""
    result = lab.patch(model, [[1, 2]], [[1, 3]], lab.LogitDiff(3, 9), "residual")
    assert "3 cells share the largest effect" in shown(result) and "restores 100%" in shown(result)


def test_attribution_has_a_folder_and_a_report(model, tmp_path):
    result = lab.attribute(model, CLEAN, METRIC, tmp_path)
    assert f"adds {result.rest:.2f}" in shown(result, tmp_path)
    (picture,) = Page(lab.report(tmp_path)).sources
    assert {"MLP", f"{result.top(1)[0].contribution.value:.2f}"} <= set(labels(picture))


def test_a_stopped_run_resumes_after_the_pairs_that_are_done(model, tmp_path, monkeypatch):
    def stop(_stage, done, _total):
        if done == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(grid, "_MAX_PROMPTS_AT_ONCE", 2)
    whole = lab.patch(model, CLEAN, CORRUPT, METRIC)
    with pytest.raises(KeyboardInterrupt):
        lab.patch(model, CLEAN, CORRUPT, METRIC, out=tmp_path, progress=stop)
    told = []
    assert lab.patch(model, CLEAN, CORRUPT, METRIC, out=tmp_path, progress=lambda *now: told.append(now[1])) == whole
    assert told == [2, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": lab.LogitDiff(stock.CORRECT, 0)}, "the metrics differ"),
        ({"corrupt": CORRUPT[::-1]}, "the pairs differ"),
        ({"spans": {"last": -1}}, "the spans differ"),
        ({"to": "logits"}, "to was None"),
    ],
)
def test_another_run_on_the_same_folder_is_refused(change, message, model, tmp_path):
    arguments = {"clean": CLEAN, "corrupt": CORRUPT, "metric": METRIC, "out": tmp_path}
    lab.patch(model, **arguments)
    with pytest.raises(lab.InputError, match=message):
        lab.patch(model, **arguments | change)


def test_a_function_as_metric_starts_over(model, tmp_path):
    token = [3]

    def metric(logits, _index):
        return logits[:, token[0]]

    first = lab.patch(model, CLEAN, CORRUPT, metric, out=tmp_path)
    token[0] = 4
    second = lab.patch(model, CLEAN, CORRUPT, metric, out=tmp_path)
    assert second == lab.patch(model, CLEAN, CORRUPT, metric) != first
    assert (tmp_path / "previous" / studies.CHANGES_FILE).is_file()


def test_repeated_and_mirrored_pairs_count_once(model):
    clean = [CLEAN[0], CLEAN[0], CORRUPT[0]]
    corrupt = [CORRUPT[0], CORRUPT[0], CLEAN[0]]
    result = lab.patch(model, clean, corrupt, lab.LogitDiff([3, 3, 9], [9, 9, 3]))
    assert np.isnan(result.low).all()
    assert "One pair gives no intervals." in shown(result)


def test_effects_have_intervals_only_if_the_pairs_show_a_difference(model):
    clean = [tiny.ids(4, seed) for seed in range(12)]
    corrupt = [tiny.ids(4, seed) for seed in range(12, 24)]
    gaps = model.logits(clean) - model.logits(corrupt)
    clear = lab.patch(model, clean, corrupt, lab.LogitDiff(gaps.argmax(dim=1), gaps.argmin(dim=1)))
    assert (clear.low < clear.effects).all() and (clear.effects < clear.high).all() and not clear.notes

    highest, lowest = gaps.argmax(dim=1).tolist(), gaps.argmin(dim=1).tolist()
    mixed = lab.patch(model, clean, corrupt, lab.LogitDiff(highest[:6] + lowest[6:], lowest[:6] + highest[6:]))
    assert np.isnan(mixed.low).all()
    assert "do not show that the clean and the corrupt mean differ" in mixed.notes[0]


def test_tokens_stay_text_in_the_page_and_in_its_picture(tmp_path):
    result = lab.patch(with_markup_token(), [f"a{MARKUP} "], [f"b{MARKUP} "], lab.LogitDiff(3, 9), "mlp", out=tmp_path)
    page = Page(lab.report(tmp_path))
    assert "script" not in page.tags and "\x1b" not in page.text
    assert repr(MARKUP) in page.text
    assert {"a / b", "$x^{2$ <script>&\\x1b\\n\\u202e日本"[:24] + "…", "␣"} <= set(labels(page.sources[0]))
    assert result.to_frame("pairs").clean[0] == f"a{MARKUP} "


def test_the_picture_of_long_prompts_starts_at_their_first_difference(model):
    start = tiny.ids(50)
    result = lab.patch(model, [[*start, 1, 2]], [[*start, 3, 2]], lab.LogitDiff(3, 9), "mlp")
    axes = result.to_figure().axes[0]
    assert [label.get_text().partition(":")[0] for label in axes.get_xticklabels()] == ["50", "51"]
    np.testing.assert_array_equal(axes.images[0].get_array(), result.effects[:, 50:])


def test_a_pattern_draws_itself_with_its_tokens():
    model = with_markup_token()
    patterns = model.capture(["xy", f"{MARKUP}zw"], [0, 2], site="pattern")
    fragment = Fragment(patterns)
    assert len(fragment.sources) == 3 and "to_figure(layer, prompt)" in fragment.text
    assert {"z", "w", "attention in layer 0"} <= set(labels(fragment.sources[2]))

    everywhere = model.capture(["xy", "abc"], [0, 2], "all", site="pattern")
    panels = everywhere.to_figure(-1, 1).axes[:4]
    np.testing.assert_array_equal([axes.images[0].get_array() for axes in panels], everywhere[2][1])
    assert [label.get_text() for label in panels[3].get_yticklabels()] == ["a", "b", "c"]
    with pytest.raises(lab.InputError, match="patterns of 2 prompts in the layers"):
        everywhere.to_figure(1)
    with pytest.raises(lab.InputError, match="only attention patterns"):
        model.capture(["xy"]).to_figure()


def test_a_generations_pattern_has_the_tokens_of_its_reply(model):
    (row,) = model.generate(["Hi"], 3, layers=[1], at="last_response", site="pattern")
    axes = row.activations.to_figure().axes[0]
    assert len(axes.get_xticklabels()) == len(row.tokens.ids) == axes.images[0].get_array().shape[1]


@pytest.mark.parametrize(
    ("template", "answer_starts_after"),
    [(thinkers.OPENS_A_BLOCK, "<think></think>"), (thinkers.HAS_CHANNELS, "<|channel|>final<|message|>")],
)
def test_a_thinking_model_is_measured_at_the_first_token_of_its_answer(template, answer_starts_after):
    model = lab.Model(tiny.hf_model(), tiny.tokenizer(template))
    metric = lab.LogitDiff("y", "n")
    scores = model.choices(["ab", "cb"], ["y", "n"])
    clean, corrupt = (scores[:, 0] - scores[:, 1]).tolist()

    result = lab.patch(model, ["ab"], ["cb"], metric, layers=[2])
    assert result.pairs[0].clean.endswith(answer_starts_after)
    assert (result.clean.value, result.corrupt.value) == pytest.approx((clean, corrupt), abs=1e-4)
    assert lab.attribute(model, ["ab"], metric).total.value == pytest.approx(clean, abs=1e-4)


def test_a_model_that_would_open_its_own_think_block_is_measured_as_with_thinking_off():
    def total(template, thinking):
        model = lab.Model(tiny.hf_model(), tiny.tokenizer(template), template_options={"enable_thinking": thinking})
        scores = model.choices(["ab"], ["y", "n"])[0]
        attributed = lab.attribute(model, ["ab"], lab.LogitDiff("y", "n")).total.value
        assert attributed == pytest.approx(float(scores[0] - scores[1]), abs=1e-4)
        return attributed

    assert total(thinkers.HAS_A_SWITCH, True) == total(thinkers.HAS_A_SWITCH, False)
    with pytest.raises(lab.InputError, match="would start the reasoning"):
        total("{% if enable_thinking %}Think first.{% endif %}" + tiny.CHAT, True)


def test_the_report_names_what_distorts_its_effects(model):
    def notes(model, corrupt, site):
        return " ".join(lab.patch(model, [[1, 2, 3]], [corrupt], lab.LogitDiff(3, 9), site, layers=[2]).notes)

    with pytest.raises(lab.InputError, match="rotation of its own position"):
        notes(model, [4, 5, 2, 3], "query")
    assert "only at the last token" in notes(lab.Model(tiny.hf_model("gpt2")), [4, 5, 2, 3], "query")
    assert notes(model, [4, 2, 3], "query") == "One pair gives no intervals."
    assert "ran in bfloat16" in notes(lab.Model(tiny.hf_model().bfloat16()), [4, 2, 3], "head")
