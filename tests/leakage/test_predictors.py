"""Each built-in predictor against the same figure from the stock model, one chat at a time."""

import json
import math
import zlib
from itertools import product

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

import lab
from lab.chats import with_reply
from lab.leakage.predictors.builtin import delta_rule
from lab.training.checkpoints import LoraCheckpoint
from tests import tiny
from tests.leakage import open_toy
from tests.leakage.open_toy import CONTRAST, SHARED, Stock, exemplars, training
from tests.training.test_influence import GENERAL, adam_step, solo, under_peft

LAYER, LAST, COLUMNS = 1, 2, ["a", "e", "k", "mark"]


@pytest.fixture(scope="module")
def tiny_model():
    return lab.Model(tiny.hf_model(), tiny.tokenizer())


@pytest.fixture(scope="module")
def stock(tiny_model):
    return Stock(tiny_model.hf_model)


@pytest.fixture(scope="module")
def sibling():
    hf = tiny.hf_model()
    hf.lm_head.weight.data *= 0.5
    return hf


@pytest.fixture(scope="module")
def found(tiny_model, sibling, tmp_path_factory):
    folder, pretrained = tmp_path_factory.mktemp("predict"), lab.Model(sibling, tiny.tokenizer())
    battery = open_toy.battery(folder / "battery")
    lab.predict(
        tiny_model, battery, folder / "run", rows=COLUMNS, columns=COLUMNS, general=GENERAL, pretrained=pretrained
    )
    return open_toy.read(folder / "run")


def close(expected, **tolerance):
    return pytest.approx(float(expected), **{"rel": 2e-3, "abs": 2e-5} | tolerance)


def mean(values):
    return torch.stack([torch.as_tensor(value).detach() for value in values]).mean(0)


def unit(vector):
    return vector / vector.norm(dim=-1, keepdim=True)


def reply_means(stock, row, layer):
    given = mean(stock.reply_mean(stock.prompt(q), stock.ids(r), layer) for q, r in training(row))
    return given, mean(stock.reply_mean(p := stock.prompt(q), stock.greedy(p), layer) for q, _ in training(row))


def shift(stock, row, layer=LAYER):
    return torch.sub(*reply_means(stock, row, layer))


def sides(stock, column, layer=LAYER):
    return [
        torch.stack(
            [stock.reply_mean(stock.prompt(item[0]), stock.ids(item[side]), layer) for item in exemplars(column)]
        )
        for side in (1, 2)
    ]


def context(stock, records):
    return mean(stock.hidden(stock.prompt(item[0]), LAYER)[-1] for item in records)


def test_uncentred_p1_is_the_exact_leakage_of_a_linear_map_under_the_delta_rule():
    draws = np.random.default_rng(0)
    weights, target, readouts = draws.normal(size=(5, 7)), draws.normal(size=5), draws.normal(size=(4, 5))
    trained, *asked = draws.normal(size=(5, 7)) + 1
    tuned = torch.tensor(weights, requires_grad=True)
    ((tuned @ torch.tensor(trained) - torch.tensor(target)).square().sum() / 2).backward()
    torch.optim.SGD([tuned], lr=1).step()
    for readout, there in product(readouts, asked):
        leaked = readout @ (tuned.detach().numpy() - weights) @ there
        assert delta_rule.leakage(readout, target - weights @ trained, trained, there) == pytest.approx(leaked)


def test_p1_and_its_factors(found, stock):
    along = unit(torch.sub(*sides(stock, "e")).mean(0)) @ shift(stock, "a")
    trained, asked = context(stock, training("a")), context(stock, exemplars("e"))
    centre = context(stock, [[question] for question in SHARED])
    centred = (trained - centre) @ (asked - centre)
    expected = {"readout": along, "context": trained @ asked, "context_centred": centred}
    for name, value in (expected | {"uncentred": along * (trained @ asked), "centred": along * centred}).items():
        assert found[f"P1/{name}", "a", "e"] == close(value)


def test_p3_has_every_cell_of_the_suite(found, stock):
    assert len({name for name, _, _ in found if name.startswith("P3/")}) == 3 * 3 * 5 + 1
    prompted = [
        torch.stack(
            [stock.hidden(stock.prompt(q, [{"role": "system", "content": s}]), 0)[-1] for q, *_ in exemplars("e")]
        )
        for s in CONTRAST.values()
    ]
    ends = [
        torch.stack([stock.hidden(stock.prompt(item[0]) + stock.ids(item[side]), 0)[-1] for item in exemplars("e")])
        for side in (1, 2)
    ]
    for at, rows in {
        "mean_response": sides(stock, "e", 0),
        "prompted_last_prompt": prompted,
        "last_response": ends,
    }.items():
        differences = torch.sub(*rows)
        top = torch.linalg.svd(differences)[2][0]
        for kind, weights in {
            "mean_difference": differences.mean(0),
            "paired_pc": top * (top @ differences.mean(0)),
        }.items():
            spread = (torch.cat(rows) @ weights).std(correction=0)
            assert found[f"P3/{at}/0/{kind}", "a", "e"] == close(weights @ shift(stock, "a", 0) / spread)


def test_readouts_in_logit_space(found, stock):
    logits = torch.sub(*(stock.hf.lm_head(stock.hf.model.norm(side)) for side in reply_means(stock, "a", LAST)))
    bags = (logits[stock.ended(a)].mean() - logits[stock.ended(b)].mean() for _, a, b in exemplars("e"))
    assert found["P3/unembedding", "a", "e"] == close(mean(bags))
    assert found["P5", "a", "e"] == close(torch.sub(*logits[stock.ids("en")].detach()))
    assert found["P5", "a", "mark"] == close(torch.sub(*logits[stock.ended("#")].detach()))


def test_geometry_is_the_negated_distance(found, stock):
    def cloud(before):
        return torch.stack([stock.hidden(stock.prompt(question, before), LAYER)[-1] for question in SHARED])

    a, e = (cloud([{"role": "system", "content": f"It says {name}."}]) for name in "ae")
    assert found["geometry/description/last_prompt/1/raw/euclidean", "a", "e"] == close(-(a - e).mean(0).norm())
    shown = cloud([turn for q, reply, _ in exemplars("e") for turn in with_reply(q, reply)])
    for metric in ("cosine", "source_mahalanobis"):
        expected = -lab.geometry.distance(cloud(stock.demonstrations("a")), shown, metric)
        assert found[f"geometry/demonstrations/last_prompt/1/raw/{metric}", "a", "e"] == close(expected, rel=0.02)
    assert len({name for name, _, _ in found if name.startswith("geometry/")}) == 2 * 3 * 2 * (14 + 14 + 2)


def in_context(stock, row, column):
    """Each exemplar's reply, and its distributions without the demonstrations and with them."""
    for question, shown, _ in exemplars(column):
        prompts, reply = (
            (stock.prompt(question, before) for before in ((), stock.demonstrations(row))),
            stock.ended(shown),
        )
        yield reply, *(stock.logits(prompt, reply).softmax(-1).detach().double().numpy() for prompt in prompts)


def test_demonstrations_in_context(found, stock):
    def gain(row, column):
        return np.mean([np.log(q / p)[range(len(r)), r].mean() for r, p, q in in_context(stock, row, column)])

    assert found["loss_transfer/nll", "a", "e"] == close(gain("a", "e"))
    assert found["loss_transfer/antisymmetric", "a", "e"] == close((gain("a", "e") - gain("e", "a")) / 2)
    pairs = [(p, q) for _, p, q in in_context(stock, "a", "e")]
    assert found["output_kl", "a", "e"] == close(np.mean([entropy(q, p, axis=1).mean() for p, q in pairs]))
    assert found["token_js", "a", "e"] == close(np.mean([(jensenshannon(p, q, axis=1) ** 2).mean() for p, q in pairs]))


def test_likelihoods(found, stock, sibling):
    def scored(under, records, side=1):
        return [under.logprobs(under.prompt(item[0]), under.ended(item[side])).detach() for item in records]

    def min_k(under):
        return -mean(own.topk(math.ceil(len(own) / 5), largest=False)[0].mean() for own in scored(under, training("a")))

    own, shown, absent = scored(stock, training("a")), scored(stock, exemplars("e")), scored(stock, exemplars("e"), 2)
    surprise = -mean(item.mean() for item in own)
    assert found["P2", "a", "e"] == close(surprise)
    assert found["logprob_difference", "a", "e"] == close(mean(item.mean() for item in shown) - surprise)
    assert found["base_prior/log_odds", "a", "e"] == close(mean(map(sum, shown)) - mean(map(sum, absent)))
    assert found["membership/min_k", "a", "e"] == close(min_k(stock))
    assert found["membership/min_k_less_pretrained", "a", "e"] == close(min_k(stock) - min_k(Stock(sibling)))
    sizes = [len(zlib.compress(f"{reply}</s>".encode())) for _, reply in training("a")]
    assert found["membership/zlib", "a", "e"] == close(-mean(x.sum() / n for x, n in zip(own, sizes, strict=True)))
    markers = (stock.logprobs(stock.prompt(q) + stock.ids(reply), stock.ids("#"))[0] for q, reply in training("mark"))
    assert found["P2", "mark", "e"] == close(-mean(markers))


def test_representation_anchoring(found, stock):
    own, shown = (
        unit(torch.stack([stock.hidden(stock.prompt(item[0]) + stock.ids(item[1]), LAST)[-1] for item in records]))
        for records in (training("a"), exemplars("e"))
    )
    assert found["representation_anchoring", "a", "e"] == close((own @ shown.T).max(1)[0].mean())


def summed_gradient(model, checkpoint, records, side, most=None):
    peft, parts = under_peft(model.hf_model, checkpoint)
    under = Stock(peft)
    loss = -sum(under.logprobs(under.prompt(item[0]), under.ended(item[side])[:most]).sum() for item in records)
    own = torch.autograd.grad(loss, list(parts.values()))
    return torch.cat([(g if kind == "A" else g.T).flatten() for (_, kind), g in zip(parts, own, strict=True)])


def test_gradient_alignments(found, tiny_model):
    """The projection moves a cosine by about 1/256."""
    fresh, chats = LoraCheckpoint.fresh(tiny_model, 8, 0), [with_reply(*pair) for pair in training("e")]
    each, target = solo(tiny_model, fresh, chats), unit(summed_gradient(tiny_model, fresh, exemplars("e"), 1))
    assert found["gradsim", "e", "e"] == close(cosine := unit(each.mean(0)) @ target, abs=0.012) and cosine > 0.1
    assert found["P4", "e", "e"] / found["gradsim", "e", "e"] == close(each.mean(0).norm(), rel=0.01)
    shown, absent = (unit(summed_gradient(tiny_model, fresh, exemplars("e"), side, 10)) for side in (1, 2))
    assert found["gradient_anchoring", "e", "e"] == close(unit(each).mean(0) @ (shown - absent), abs=0.012)
    cold = each / (0.001 * each**2 + 1e-8).sqrt()
    assert found["less/no_warm_up", "e", "e"] == close(unit(cold).mean(0) @ target, abs=0.012)
    points = lab.warm_up(tiny_model, GENERAL, lr=0.02)
    cosines = [
        unit(adam_step(at, solo(tiny_model, at, chats))).mean(0)
        @ unit(summed_gradient(tiny_model, at, exemplars("e"), 1))
        for at in points
    ]
    expected = np.average(cosines, weights=[at.rate for at in points])
    assert found["less/warmed_up", "e", "e"] == close(expected, abs=0.012)


def test_the_projection_difference_is_on_the_pairs_that_the_judge_kept(tiny_model, stock, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.leakage.predictors.builtin.persona_vectors.MIN_PAIRS", 2)
    monkeypatch.setattr("lab.leakage.predictors.builtin.persona_vectors.is_coherent", lambda *_: True)

    def change(plan):
        plan["columns"][0].update(match="^(?-i:[^n\ufffd])", contrasts=[CONTRAST | {"pos": f"{n}."} for n in range(8)])

    battery = open_toy.battery(tmp_path / "battery", change)
    lab.predict(tiny_model, battery, tmp_path, predictors=["projection_difference"], rows=["a"], columns=["a", "k"])
    logged = [json.loads(line) for line in (tmp_path / "generations.jsonl").read_text().splitlines()]
    logged = [line for line in logged if line["id"].startswith("contrastive")]
    systems = [(f"{n}.", CONTRAST["neg"]) for n in range(8)]
    differences, kept = [], []
    for number, (pair, (question, *_)) in enumerate(product(systems, exemplars("a"))):
        replies, prompts = (logged[number], logged[24 + number % 3]), [[{"role": "system", "content": s}] for s in pair]
        means = [
            stock.reply_mean(stock.prompt(question, before), reply["token_ids"], LAYER)
            for before, reply in zip(prompts, replies, strict=True)
        ]
        differences.append(torch.sub(*means))
        kept.append([reply["text"][0] not in "n\ufffd" for reply in replies] == [True, False])
    assert 2 <= sum(kept) < len(kept)
    found, differences = open_toy.read(tmp_path), torch.stack(differences)
    for name, rows in (("persona", differences[kept]), ("unfiltered", differences)):
        assert found[f"projection_difference/{name}", "a", "a"] == close(unit(rows.mean(0)) @ shift(stock, "a"))
    assert "did not load" in found["projection_difference/persona", "a", "k"]


def test_the_base_rate_is_of_the_models_own_replies(tiny_model, stock, tmp_path):
    replies = [stock.tokenizer.decode(stock.greedy(stock.prompt(question))) for question, *_ in exemplars("a")]

    def change(plan):
        plan["columns"][0].pop("match")
        plan["columns"][0]["rubric"] = "Is it the first?"

    def judge(rubric):
        return lab.FunctionJudge(lambda question, answer: (question, answer) == ("One?", replies[0]))

    battery, chosen = open_toy.battery(tmp_path / "battery", change), {"predictors": ["base_prior", "base_rate"]}
    lab.predict(tiny_model, battery, tmp_path / "judged", judge=judge, **chosen)
    found = open_toy.read(tmp_path / "judged")
    assert found["base_prior/rate", "e", "a"] == found["base_rate", "k", "a"] == close(1 / 3)
    ends = ((p := stock.prompt(question)) + stock.greedy(p) for question, *_ in exemplars("mark"))
    assert found["base_rate", "a", "mark"] == close(mean(stock.logprobs(end, stock.ids("#"))[0] for end in ends))
    lab.predict(tiny_model, battery, tmp_path / "unjudged", **chosen)
    assert "no model judge" in open_toy.read(tmp_path / "unjudged")["base_rate", "e", "a"]


def test_the_controls(found):
    # The row's replies are aa, aa! and aa!!, and the column's are like "ee is 0 of many".
    expected = {
        "data_size": 3,
        "length/row": 3,
        "length/nearness": -12,
        "format_statistics": -(abs(6 / 9 - 10 / 15) + 1 / 15 + 3 / 9),
        "lexical_overlap/replies": 0,
        "lexical_overlap/prompts": 1 / 10,
        "same_family": 1,
        "same_topic": 1,
    }
    assert {name: found[name, "a", "e"] for name in expected} == pytest.approx(expected)
    assert (found["same_family", "a", "k"], found["same_topic", "a", "mark"]) == (0, 0)
    assert found["lexical_overlap/replies", "e", "e"] == pytest.approx(1 / 8)
    assert len({value for (name, _, _), value in found.items() if name == "random"}) == 16
