"""Work that rows have in common is done once, shown by counting tokens; and batches fit the memory."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import lab
from tests import solo, tiny
from tests.hooks import watch

PROMPT = tiny.ids(10)
UNEQUAL = [tiny.ids(length, length) for length in (3, 5, 9)]


def steer(layer, scale=1.0, positions="all"):
    return [lab.Steer(tiny.vector(0), layer, scale, positions)]


def test_no_padding_goes_through_a_block(model):
    with watch.tokens_through(model.hf_model) as counts:
        model.capture(UNEQUAL)
    assert counts == {0: 17, 1: 17, 2: 17}


def test_rows_share_every_block_up_to_their_first_edited_layer(model):
    edits = [[], steer(0, 1.0), steer(0, 2.0), steer(1, 1.0), steer(1, 2.0), steer(2)]
    with watch.tokens_through(model.hf_model) as counts:
        model.generate([PROMPT] * 6, 1, edits=edits)
    assert counts == {0: 10, 1: 30, 2: 50, "head": 6}


def test_rows_share_every_token_before_their_first_edited_position(model):
    with watch.tokens_through(model.hf_model) as counts:
        model.capture([PROMPT] * 4, edits=[steer(0, scale, "response") for scale in (1, 2, 3, 4)])
    assert counts == {0: 10, 1: 9 + 4, 2: 9 + 4}


def test_rows_with_equal_edits_share_all_blocks(model):
    edits = [[*steer(0), lab.WeightNoise(0.05, seed)] for seed in (0, 1, 0, 1)]
    model.capture([PROMPT], edits=edits[0])
    with watch.tokens_through(model.hf_model) as counts:
        model.capture([PROMPT] * 4, edits=edits)
    assert counts == {0: 20, 1: 20, 2: 20}


def test_a_common_prefix_runs_once(model):
    with watch.tokens_through(model.hf_model) as counts:
        model.capture([PROMPT + ending for ending in UNEQUAL], edits=steer(0))
    assert counts == {0: 10 + 17, 1: 10 + 17, 2: 10 + 17}


def test_a_prompt_sampled_many_times_runs_once(model):
    with watch.tokens_through(model.hf_model) as counts:
        rows = model.generate([PROMPT] * 5, 3, temperature=1.0)
    assert [len(row.token_ids) for row in rows] == [3] * 5
    assert counts == {0: 10 + 2 * 5, 1: 10 + 2 * 5, 2: 10 + 2 * 5, "head": 1 + 2 * 5}


def test_rows_with_different_edits_decode_together_and_leave_when_they_finish(model):
    hf = model.hf_model
    edits = [[], steer(0, 3.0), steer(1, -3.0), [lab.WeightNoise(0.1, 1)], [lab.ActivationNoise(1, 2.0, norm=9.0)]]
    replies = [solo.greedy(hf, PROMPT, 6, row_edits) for row_edits in edits]
    stops = hf.generation_config.eos_token_id = [replies[1][1], replies[3][3]]
    lengths = [next((step for step, token in enumerate(reply) if token in stops), len(reply)) for reply in replies]
    assert len(set(lengths)) >= 3 and max(lengths) == 6
    model.capture([PROMPT], edits=edits[3])
    with watch.outputs_of(solo.blocks(hf)[0]) as passes:
        model.generate([PROMPT] * 5, 6, edits=edits)
    assert [len(tokens) for tokens in passes[1:]] == [sum(length > step for length in lengths) for step in range(5)]


def test_capture_stops_at_its_deepest_layer(wrap):
    model = wrap(tiny.hf_model())
    with watch.tokens_through(model.hf_model) as counts:
        model.capture([PROMPT], [0, 1], edits=steer(2))
    assert counts == {0: 10, 1: 10}


def test_logits_are_formed_only_where_they_are_read(wrap):
    model = wrap(tiny.hf_model())
    with watch.tokens_through(model.hf_model) as scoring:
        model.logprobs(UNEQUAL, [[1, 2], [3], [4, 5, 6]])
    with watch.tokens_through(model.hf_model) as generating:
        model.generate(UNEQUAL, 2)
    assert (scoring["head"], generating["head"]) == (6, 6)


@pytest.mark.parametrize(
    ("options", "n_tokens"),
    [
        ({}, 3),
        ({"edits": steer(1)}, 3),
        ({"edits": steer(2)}, 3),
        ({"edits": [lab.Apply(torch.tanh, 1)]}, 3),
        ({"edits": [lab.Apply(torch.tanh, 2)]}, 17),
        ({"edits": [type("Subclass", (lab.Apply,), {})(torch.tanh, 2)]}, 17),
        ({"layers": [2], "at": "mean_prompt"}, 17),
    ],
)
def test_the_last_mlp_runs_only_where_logits_are_read_unless_the_user_sees_its_block(options, n_tokens, model):
    with FlopCounterMode(display=False) as counter:
        model.generate(UNEQUAL, 1, **options)
    in_mlps = {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items() if name.endswith("mlp")}
    assert in_mlps["LlamaForCausalLM.model.layers.2.mlp"] == n_tokens * 2 * 3 * tiny.WIDTH * 48


@pytest.mark.parametrize("site", ["residual", "attention", "mlp"])
def test_edits_of_the_last_block_act_while_its_mlp_skips_tokens(site, model):
    edits = [[lab.Clamp(tiny.vector(n), 2, 9.0, site=site), lab.WeightNoise(0.05, n % 2)] for n in range(4)]
    for row_edits, logits in zip(edits, model.logits([PROMPT] * 4, edits=edits), strict=True):
        weighted = solo.with_weights(model.hf_model, row_edits)
        solo.assert_close(logits, solo.forward(weighted, PROMPT, row_edits[:1])[0][-1])


def test_an_observer_sees_the_last_blocks_true_output_for_every_token(model):
    with watch.outputs_of(solo.blocks(model.hf_model)[-1]) as passes:
        model.generate([PROMPT], 1)
    solo.assert_close(passes[0], solo.forward(model.hf_model, PROMPT)[1][2])


def test_no_pass_exceeds_the_token_budget(wrap):
    hf = tiny.hf_model()
    model = wrap(hf, token_budget=35)
    with watch.outputs_of(solo.blocks(hf)[0]) as passes:
        model.capture([tiny.ids(10, seed) for seed in range(8)])
    assert 10 < max(map(len, passes)) <= 35


def limit_memory(hf, tokens, error):
    """Fails in the last block, when the lower ones have already edited and read. Returns the refused sizes."""
    refused = []

    def check(_module, args):
        if (size := args[0].shape[:-1].numel()) > tokens:
            refused.append(size)
            raise error

    solo.blocks(hf)[-1].register_forward_pre_hook(watch.observer(check))
    return refused


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
    ids=["gpu", "python", "cpu"],
)
def test_running_out_of_memory_halves_the_batch_and_changes_no_result(error, wrap):
    prompts, edits = [tiny.ids(4 + seed % 5, seed) for seed in range(12)], [steer(n % 3, n) for n in range(12)]
    roomy, tight = wrap(tiny.hf_model()), wrap(tiny.hf_model())
    refused = limit_memory(tight.hf_model, 30, error)
    rows, expected = (model.generate(prompts, 3, 1.0, edits=edits, layers=[0, 2]) for model in (tight, roomy))
    assert 1 <= len(refused) <= 4
    assert rows == expected
    for row, other in zip(rows, expected, strict=True):
        solo.assert_close(row.activations[0], other.activations[0])
    solo.assert_close(*(model.capture(prompts, edits=edits)[2] for model in (tight, roomy)))
    solo.assert_close(*(torch.cat(model.logprobs(rows, edits=edits)) for model in (tight, roomy)))


@pytest.mark.parametrize("token_budget", [None, 200])
def test_running_out_of_memory_does_not_shrink_later_calls(token_budget, wrap):
    hf = tiny.hf_model()
    model = wrap(hf, token_budget=token_budget)
    prompts = [tiny.ids(10, seed) for seed in range(8)]
    errors = [torch.OutOfMemoryError()]

    def fail_once(_module, _args):
        if errors:
            raise errors.pop()

    solo.blocks(hf)[-1].register_forward_pre_hook(watch.observer(fail_once))
    model.capture(prompts)
    with watch.outputs_of(solo.blocks(hf)[0]) as passes:
        model.capture(prompts)
    assert not errors and [len(tokens) for tokens in passes] == [80]


def test_a_row_that_does_not_fit_alone_raises(wrap):
    model = wrap(tiny.hf_model())
    limit_memory(model.hf_model, 8, torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        model.capture(UNEQUAL)


def test_another_error_is_not_retried(model):
    refused = limit_memory(model.hf_model, 10, RuntimeError("a fault"))
    with pytest.raises(RuntimeError, match="a fault"):
        model.capture(UNEQUAL)
    assert refused == [17]
