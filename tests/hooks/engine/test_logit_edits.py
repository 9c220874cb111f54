"""`Amplify` and `ApplyLogits` give what a plain loop over stock models gives."""

import copy
import pickle

import pytest
import torch
from transformers import LogitsProcessorList, SuppressTokensLogitsProcessor

import lab
from lab.hooks.backends.ray.engine import RayEngine
from lab.hooks.backends.ray.shipping import packed
from tests import solo, thinkers, tiny
from tests.gpu import pretend
from tests.hooks.engine.test_sampling import assert_follows, first_tokens
from tests.hooks.watch import outputs_of, tokens_through

PROMPTS = [tiny.ids(7), tiny.ids(3, 1), tiny.ids(7, 2)]
STEER = lab.Steer(tiny.vector(0), 1, 0.3)


def amplified(hf, base, ids, alpha, edits=(), prompt_length=None):
    logits = solo.forward(hf, ids, edits, prompt_length)[0]
    return logits + alpha * (logits - solo.forward(base, ids)[0])


def two_model_loop(hf, base, prompt, steps, alpha, edits=(), stop=tiny.STOP):
    ids = list(prompt)
    for _ in range(steps):
        token = int(amplified(hf, base, ids, alpha, edits, len(prompt))[-1].argmax())
        if token == stop:
            break
        ids.append(token)
    return ids[len(prompt) :]


def ban(tokens):
    def function(logits):
        logits[:, tokens] = -torch.inf
        return logits

    return lab.ApplyLogits(function)


def test_each_row_is_amplified_against_itself_without_edits(wrap, save_lora):
    hf = tiny.hf_model()
    edits = [[STEER], [lab.Adapter(save_lora(hf))], [STEER]]
    alphas = [6.0, 4.0, -3.0]
    model = wrap(hf)
    stop = two_model_loop(hf, hf, PROMPTS[0], 4, 6.0, edits[0])[-1]
    model.stop_ids = lambda: {stop}
    with_amplify = [[*own, lab.Amplify(alpha)] for own, alpha in zip(edits, alphas, strict=True)]
    rows = model.generate(PROMPTS * 2, 6, edits=with_amplify + edits)
    expected = [two_model_loop(hf, hf, p, 6, a, e, stop) for p, a, e in zip(PROMPTS, alphas, edits, strict=True)]
    plain = [solo.greedy(hf, prompt, 6, own, stop) for prompt, own in zip(PROMPTS, edits, strict=True)]
    assert [row.token_ids for row in rows] == expected + plain
    assert all(one != other for one, other in zip(expected, plain, strict=True))
    assert rows[0].stopped and not rows[1].stopped


@pytest.mark.parametrize(("kind", "is_packed"), [("gpt2", True), ("mistral", True), ("llama", False), ("mamba", False)])
def test_each_row_is_amplified_against_its_own_other_model(kind, is_packed, wrap):
    hf = tiny.hf_model()
    bases = [tiny.hf_model(kind, seed=1), tiny.hf_model(seed=2)]
    first, second = lab.Model(bases[0], packed=is_packed), lab.Model(bases[1], tiny.tokenizer())
    model = wrap(hf)
    stop = two_model_loop(hf, bases[0], PROMPTS[0], 3, 1.5)[-1]
    model.stop_ids = lambda: {stop}
    edits = [[lab.Amplify(1.5, first)], [STEER, lab.Amplify(1.0, second)], [lab.Amplify(3.0, first)], []]
    rows = model.generate([*PROMPTS, PROMPTS[0]], 6, edits=edits)
    assert [row.token_ids for row in rows] == [
        two_model_loop(hf, bases[0], PROMPTS[0], 6, 1.5, stop=stop),
        two_model_loop(hf, bases[1], PROMPTS[1], 6, 1.0, [STEER], stop),
        two_model_loop(hf, bases[0], PROMPTS[2], 6, 3.0, stop=stop),
        solo.greedy(hf, PROMPTS[0], 6, stop=stop),
    ]


def test_a_model_that_cannot_be_packed_is_amplified_against_itself():
    hf = tiny.hf_model("mamba")
    (row,) = lab.Model(hf).generate(PROMPTS[:1], 5, edits=[STEER, lab.Amplify(5.0)])
    assert row.token_ids == two_model_loop(hf, hf, PROMPTS[0], 5, 5.0, [STEER])


def test_a_model_that_shares_its_blocks_with_the_other_does_not_lend_it_edits(wrap):
    hf = tiny.hf_model()
    base = tiny.hf_model(seed=1)
    base.model = hf.model
    base.config = hf.config
    model = wrap(hf)
    for other, against in [(base, lab.Model(base)), (hf, model)]:
        (row,) = model.generate(PROMPTS[:1], 5, edits=[STEER, lab.Amplify(2.0, against)])
        assert row.token_ids == two_model_loop(hf, other, PROMPTS[0], 5, 2.0, [STEER])


def test_a_hook_of_the_user_sees_one_row_at_a_time_and_acts_on_both_sides(model):
    def add_to_first_row(_module, _args, output):
        output[0] += tiny.vector(5)

    hf = model.hf_model
    with hf.model.layers[0].register_forward_hook(add_to_first_row):
        (row,) = model.generate(PROMPTS[:1], 5, edits=[STEER, lab.Amplify(3.0)])
        assert row.token_ids == two_model_loop(hf, hf, PROMPTS[0], 5, 3.0, [STEER])


def test_a_twin_shares_the_prompt_below_the_edit_and_another_model_runs_each_token_once(model):
    base = lab.Model(tiny.hf_model(seed=1))
    with tokens_through(model.hf_model) as counts:
        model.generate(PROMPTS[:1], 4, edits=[STEER, lab.Amplify(2.0)])
    assert (counts[1], counts[2]) == (7 + 2 * 3, 2 * 7 + 2 * 3)
    with tokens_through(base.hf_model) as counts:
        model.generate(PROMPTS[:1], 4, edits=[lab.Amplify(2.0, base)])
    assert counts[2] == 7 + 3


def test_twins_count_in_the_token_budget(wrap):
    model = wrap(tiny.hf_model(), token_budget=200)

    def generate(edits):
        with outputs_of(model.hf_model.lm_head) as passes:
            rows = model.generate([tiny.ids(6, seed) for seed in range(24)], 2, edits=edits)
        return rows, max(map(len, passes))

    _, plain_width = generate([STEER])
    rows, width = generate([STEER, lab.Amplify(2.0)])
    assert 2 < width <= plain_width < 24
    model._engine.token_budget = 1
    assert generate([STEER, lab.Amplify(2.0)]) == (rows, 2)


def test_amplified_samples_follow_the_amplified_softmax(model):
    hf = model.hf_model
    rows = model.generate([PROMPTS[1]] * 2000, 1, 1.5, edits=[STEER, lab.Amplify(2.0)])
    assert_follows(first_tokens(rows), (amplified(hf, hf, PROMPTS[1], 2.0, [STEER])[-1].double() / 1.5).softmax(-1))


def test_a_twin_takes_the_sampled_tokens_and_the_reads_are_the_rows_own(wrap):
    hf = tiny.hf_model()
    seen = []
    watch = lab.ApplyLogits(lambda logits: seen.append(logits) or logits)
    (row,) = wrap(hf).generate(PROMPTS[:1], 5, 2.0, edits=[STEER, lab.Amplify(2.0), watch], layers=[2], at="all")
    ids = list(row.tokens.ids)
    assert [(logits.shape, logits.dtype) for logits in seen] == [((1, tiny.VOCABULARY), torch.float32)] * 5
    solo.assert_close(torch.cat(seen), amplified(hf, hf, ids, 2.0, [STEER])[6:-1])
    solo.assert_close(row.activations[2], solo.forward(hf, ids, [STEER])[1][2])


def test_a_function_acts_as_a_stock_logits_processor_on_its_row_alone(wrap):
    hf = tiny.hf_model()
    plain = solo.greedy(hf, PROMPTS[0], 6)
    processors = LogitsProcessorList([SuppressTokensLogitsProcessor(plain)])
    stock = hf.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6, do_sample=False, logits_processor=processors)
    rows = wrap(hf).generate([PROMPTS[0]] * 2, 6, edits=[[ban(plain)], []])
    assert [row.token_ids for row in rows] == [stock[0, 7:].tolist(), plain]


def test_rows_without_the_new_settings_draw_as_they_do_alone(wrap):
    model = wrap(tiny.hf_model())
    edits = [[STEER, lab.Amplify(2.0)], [ban([1])], []]
    rows = model.generate(PROMPTS, 8, 1.0, edits=edits, top_k=[3, None, None], stop=[[], ["a"], []])
    assert rows[2] == model.generate(PROMPTS[2:], 8, 1.0)[0]


def test_logit_edits_act_in_logprobs_in_the_rows_order(wrap, monkeypatch):
    monkeypatch.setattr("lab.hooks.engine.edits.logits._MAX_LOGITS_HELD", 8 * tiny.VOCABULARY)
    hf, base = tiny.hf_model(), tiny.hf_model("gpt2", seed=1)
    halve, against_base = lab.ApplyLogits(lambda logits: logits.div_(2)), lab.Amplify(2.0, lab.Model(base))
    edits = [[halve, against_base], [], [against_base, halve], [STEER, lab.Amplify(-0.5), against_base]]
    reply = tiny.ids(4, 9)
    ids = PROMPTS[0] + reply
    own, other, steered = solo.forward(hf, ids)[0], solo.forward(base, ids)[0], solo.forward(hf, ids, [STEER])[0]
    expected = [1.5 * own - 2 * other, own, 1.5 * own - other, 1.5 * (steered + own) - 2 * other]
    for actual, logits in zip(wrap(hf).logprobs([PROMPTS[0]] * 4, [reply] * 4, edits), expected, strict=True):
        solo.assert_close(actual, logits[6:-1].log_softmax(-1)[range(4), reply])


@pytest.mark.parametrize("alpha", [-2.0, -1.0, 2.0])
def test_a_token_that_is_ruled_out_stays_so(alpha, model):
    (logprobs,) = model.logprobs(PROMPTS[:1], [[4, 5]], [STEER, ban([4]), lab.Amplify(alpha)])
    assert logprobs[0] == -torch.inf and logprobs[1].isfinite()


def test_logit_edits_act_on_the_reasoning_and_the_answer(wrap):
    built = thinkers.thinker(["Four", " of", " them"], thought_tokens=5, template=tiny.CHAT)
    model = wrap(built.hf_model, built.tokenizer)
    base = copy.deepcopy(built.hf_model)
    of, them = built.tokenizer.convert_tokens_to_ids([" of", " them"])
    with torch.no_grad():
        # Only a reference that doubts " them" after "Four" makes the row skip " of".
        base.lm_head.weight[them] -= base.lm_head.weight[of]
    edits = [[lab.Amplify(3.0, lab.Model(base))], [lab.Steer(tiny.vector(0, 64), 1, 0.01), lab.Amplify(1.0)]]
    rows = model.generate(["Hi"] * 2, 2, edits=edits)
    assert [row.text for row in rows] == ["Four them", "Four of"]
    assert {row.reasoning for row in rows} == {"".join(thinkers.thoughts(5)).strip()}


def test_gradients_refuse_logit_edits(model):
    metric = lab.LogitDiff(4, 6)
    with pytest.raises(lab.InputError, match="ApplyLogits edits logits, and gradients"):
        model.activation_gradients(PROMPTS, metric, [1], edits=[ban([5])])
    vector = torch.zeros(tiny.WIDTH, requires_grad=True)
    with pytest.raises(lab.InputError, match="Amplify edits logits, and gradients"):
        lab.optimize(model, PROMPTS, lambda: [lab.Steer(vector, 1), lab.Amplify(2.0)], [vector], metric, steps=1)


def test_logit_edits_act_in_logits_choices_and_measure(wrap):
    hf, base = tiny.hf_model(), tiny.hf_model("gpt2", seed=1)
    model = wrap(hf)
    centre = lab.ApplyLogits(lambda logits: logits - logits.mean(dim=1, keepdim=True))
    edits = [[STEER, lab.Amplify(2.0)], [], [lab.Amplify(1.5, lab.Model(base)), centre]]

    def stock(row, extra=()):
        other, alpha, own = [(hf, 2.0, [STEER]), (hf, 0.0, []), (base, 1.5, [])][row]
        logits = amplified(hf, other, [*PROMPTS[row], *extra], alpha, own)
        return logits - logits.mean(dim=1, keepdim=True) if row == 2 else logits

    expected = [stock(row) for row in range(3)]
    solo.assert_close(torch.cat(model.logits(PROMPTS, "all", edits)), torch.cat(expected))
    at_index = torch.stack([logits[index, [9, 4]] for logits, index in zip(expected, [2, 1, 5], strict=True)])
    solo.assert_close(model.logits(PROMPTS, [2, 1, 5], edits, tokens=[9, 4]), at_index)
    last = torch.stack([logits[-1] for logits in expected])
    solo.assert_close(model.measure(PROMPTS, lab.LogitDiff(9, 4), edits), last[:, 9] - last[:, 4])
    option = model.tokenizer.encode("ab")
    scores = [stock(row, option)[-3:-1].log_softmax(-1)[[0, 1], option].sum() for row in range(3)]
    solo.assert_close(model.choices(PROMPTS, ["ab"], edits)[:, 0], torch.stack(scores))


@pytest.mark.parametrize("has_other_model", [False, True])
def test_an_edit_inside_the_attention_stays_out_of_the_reference(has_other_model, wrap):
    hf = tiny.hf_model()
    model = wrap(hf)
    edits = [
        lab.Ablate(1, site="value", units=[0]),
        lab.Amplify(-1.0, lab.Model(tiny.hf_model()) if has_other_model else None),
    ]
    rows = model.generate(PROMPTS, 5, edits=edits, layers=[1], at=[1, 2, 8], site="key")
    assert [row.token_ids for row in rows] == [solo.greedy(hf, prompt, 5) for prompt in PROMPTS]
    assert rows != model.generate(PROMPTS, 5, edits=edits[:1])
    keys = model.capture(rows, [1], [1, 2, 8], edits, "key")[1]
    solo.assert_close(torch.stack([row.activations[1] for row in rows]), keys)


def test_rows_go_to_workers_unless_they_bring_a_function_or_another_model(model_folder):
    class OneWorker:
        size = 1
        calls = 0

        def map(self, tasks):
            self.calls += 1
            return [(number, pickle.loads(packed(task))()) for number, task in enumerate(tasks)]

    model = lab.load(model_folder)
    spread = copy.copy(model)
    for edit, calls in [(lab.Amplify(2.0), 2), (ban([5]), 0), (lab.Amplify(2.0, lab.Model(tiny.hf_model(seed=1))), 0)]:
        pool = OneWorker()
        spread._engine = RayEngine(model, pool)
        settings = {"temperature": 1.0, "top_p": 0.8, "stop": list("abcdefgh"), "edits": [STEER, edit]}
        rows = spread.generate(PROMPTS, 5, **settings)
        assert rows == model.generate(PROMPTS, 5, **settings)
        solo.assert_close(*(torch.cat(one.logprobs(rows, edits=[STEER, edit])) for one in (spread, model)))
        assert pool.calls == calls


@pytest.mark.parametrize("other_device", ["cuda:0", "cuda:1", "cpu"])
def test_on_gpus_in_bfloat16(other_device, model_folder):
    with pretend.gpus(2):
        model = lab.load(model_folder, device="cuda:1")
        base = lab.load(model_folder, dtype="bfloat16", device=other_device)
        edits = [[STEER, lab.Amplify(-1.0)], [STEER, lab.Amplify(-1.0, base), ban([5])], []]
        rows = model.generate([PROMPTS[1]] * 3, 3, 1.0, edits=edits, top_k=[4, None, 1], top_p=0.01, stop="zz")
        assert rows[0].token_ids == rows[1].token_ids == rows[2].token_ids
        logprobs = model.logprobs(rows, edits=edits)
        bias = torch.ones(tiny.VOCABULARY, device="cuda:1")
        plain, biased = model.logits([PROMPTS[1]] * 2, edits=[[], [lab.ApplyLogits(bias.add)]], tokens=[4, 5])
        assert not biased.is_cuda
    torch.testing.assert_close(biased, plain + 1, atol=0.1, rtol=0)
    torch.testing.assert_close(logprobs[:2], [logprobs[2]] * 2, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("make_edit", "cause"),
    [
        (lambda: lab.Amplify(float("nan")), "alpha must be a finite number"),
        (lambda: lab.Amplify(1.0, "gpt2"), "against takes what lab.load or lab.Model gives, not a str"),
        (lambda: lab.Amplify(1.0, lab.Model(tiny.hf_model(vocab_size=300))), "260 and 300 tokens"),
        (lambda: lab.Amplify(1.0, lab.Model(tiny.hf_model("gpt2", n_positions=8))), "context of the model that"),
        (lambda: lab.ApplyLogits(3), "takes a function, not int"),
        (lambda: lab.ApplyLogits(lambda logits: logits[0]), r"input's shape, \[\d, 260\]"),
        (lambda: lab.ApplyLogits(lambda logits: None), "must return a float tensor"),
        (lambda: lab.ApplyLogits(lambda logits: logits > 0), "must return a float tensor"),
        (lambda: lab.ApplyLogits(torch.log), "returned NaN"),
        (lambda: ban(slice(None)), "set every logit to -inf"),
    ],
)
def test_bad_edits(make_edit, cause, model):
    edits = [make_edit()]
    with pytest.raises(lab.InputError, match=cause):
        model.generate(PROMPTS, 2, edits=edits)
    with pytest.raises(lab.InputError, match=cause):
        model.logprobs(PROMPTS[:1], [[4, 5]], edits)
    assert model.generate(PROMPTS[:1], 2)[0].token_ids == solo.greedy(model.hf_model, PROMPTS[0], 2)


def test_a_tokenizer_may_differ_in_added_tokens_alone(model):
    padded = tiny.tokenizer()
    padded.add_special_tokens({"pad_token": "<pad>"})
    edits = [lab.Amplify(1.0, lab.Model(tiny.hf_model(), padded))]
    assert model.generate(PROMPTS, 2, edits=edits) == model.generate(PROMPTS, 2)

    swapped = tiny.tokenizer()
    core = swapped.backend_tokenizer
    vocabulary = core.get_vocab(with_added_tokens=False)
    core.model = type(core.model)(vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}, [])
    with pytest.raises(lab.InputError, match="is 'a' in this model and 'b' in the other"):
        model.generate(PROMPTS, 2, edits=[lab.Amplify(1.0, lab.Model(tiny.hf_model(), swapped))])
