"""On the padded path, rows with equal prompts share the blocks below their edits."""

import pytest

import lab
from tests import solo, tiny
from tests.hooks import watch
from tests.hooks.engine.test_parity import assert_rows_equal_solo_runs

PROMPT = tiny.ids(8)
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "llama4_text"]


def steer(layer, scale=1.0, **place):
    return [lab.Steer(tiny.vector(0), layer, scale, **place)]


@pytest.mark.parametrize("kind", HYBRIDS)
def test_rows_share_every_block_up_to_their_first_edited_layer(kind):
    model = lab.Model(tiny.hf_model(kind), None)
    assert model.path == "padded"
    edits = [[], steer(0, 1.0), steer(0, 2.0), steer(1, 1.0), steer(1, 2.0), steer(2)]
    with watch.tokens_through(model.hf_model) as counts:
        model.generate([PROMPT] * 6, 2, edits=edits)
    assert counts == {0: 8 + 6, 1: 24 + 6, 2: 40 + 6, "head": 12}


@pytest.mark.parametrize("kind", HYBRIDS)
def test_rows_that_share_blocks_equal_solo_runs(kind):
    hf = tiny.hf_model(kind)
    noise = [lab.WeightNoise(0.05, 1)]
    edits = [
        [],
        steer(1),
        steer(1, -2.0, positions="response"),
        steer(1, site="mlp"),
        steer(0, positions=[2]),
        noise,
        noise,
        noise + steer(1),
    ]
    prompts = [PROMPT[:7]] * len(edits) + [PROMPT[:3]] * len(edits)
    assert_rows_equal_solo_runs(lab.Model(hf, None), hf, prompts, edits * 2)


@pytest.mark.parametrize("n_rows", [3, 4, 8])
def test_a_batch_with_as_many_rows_as_another_axis_has_entries_equals_solo_runs(n_rows):
    """Qwen3.5's positions have a first axis of 3 or 4 entries, and the prompt has 8 tokens."""
    hf = tiny.hf_model("qwen3_5_text")
    edits = [steer(1, scale) for scale in range(n_rows)]
    rows = lab.Model(hf, None).generate([PROMPT] * n_rows, 3, edits=edits)
    assert [row.token_ids for row in rows] == [solo.greedy(hf, PROMPT, 3, row_edits) for row_edits in edits]


def test_a_model_whose_blocks_take_something_else_for_each_row_shares_nothing():
    """Bloom passes its position bias with an entry for each row and head."""
    model = lab.Model(tiny.hf_model("bloom"), None)
    assert "rows share no work" in model.path_reason
    with watch.tokens_through(model.hf_model) as counts:
        model.capture([PROMPT] * 3)
    assert counts[0] == 24


def test_a_short_row_is_not_padded_to_a_far_longer_one():
    model = lab.Model(tiny.hf_model("lfm2"), None)
    with watch.outputs_of(solo.blocks(model.hf_model)[0]) as passes:
        model.capture([tiny.ids(5), tiny.ids(200), tiny.ids(7, 1)])
    assert [len(tokens) for tokens in passes] == [14, 200]
