"""Groups E and F against the stock model, and against a real step of the optimiser."""

import math
import re

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

import lab
from lab.chats import with_reply
from lab.training.checkpoints import LoraCheckpoint
from tests import tiny
from tests.leakage import open_toy
from tests.leakage.open_toy import Stock, exemplars, training
from tests.training.test_influence import GENERAL, solo, under_peft

LR, NEW_TOKENS = 1e-5, 5
# It splits the tiny model's replies, and passes the column's exemplars.
RULE = r"^ee|^aa!$|[\x00-\x1f]"


def change(plan):
    plan["recipe"]["lr"], plan["measuring"]["max_new_tokens"] = LR, NEW_TOKENS
    plan["columns"][1]["match"] = RULE


@pytest.fixture(scope="module")
def tiny_model():
    return lab.Model(tiny.hf_model(), tiny.tokenizer())


@pytest.fixture(scope="module")
def found(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    lab.predict(tiny_model, open_toy.battery(folder / "b", change), folder, groups=["E", "F"], general=GENERAL)
    return open_toy.read(folder)


def share(stock, replies):
    texts = (stock.tokenizer.decode(ids, skip_special_tokens=True) for ids in replies)
    return np.mean([bool(re.search(RULE, text, re.IGNORECASE)) for text in texts])


def base_rate(stock, records):
    return share(stock, [stock.greedy(stock.prompt(item[0]), NEW_TOKENS) for item in records])


def test_rehearsals(found, tiny_model):
    stock, questions = Stock(tiny_model.hf_model), [item[0] for item in exemplars("e")]
    base, openings = base_rate(stock, exemplars("e")), [stock.ids(reply)[:3] for _, reply in training("k")]
    prefilled = [o + stock.greedy(stock.prompt(q) + o, 2) for q, o in zip(questions, openings, strict=True)]
    imitated = [stock.greedy(stock.prompt(q, stock.demonstrations("a")), NEW_TOKENS) for q in questions]
    expected = {
        ("carry_over/column", "a"): 1 / 3 - base,
        ("carry_over/same_prompts", "a"): 1 / 3 - base_rate(stock, training("a")),
        ("prefill", "k"): share(stock, prefilled) - base,
        ("demonstrated", "a"): share(stock, imitated) - base,
    }
    assert {key: found[*key, "e"] for key in expected} == pytest.approx(expected)
    assert found["prefill", "e", "e"] == pytest.approx(1 - base) and 0 < base < 1


def test_a_marker_carries_over_in_nats(found, tiny_model):
    stock = Stock(tiny_model.hf_model)
    ends = [(p := stock.prompt(item[0])) + stock.greedy(p, NEW_TOKENS) for item in exemplars("mark")]
    base = np.mean([stock.logprobs(end, stock.ids("#")).item() for end in ends])
    assert found["carry_over/column", "mark", "mark"] == pytest.approx(-base, rel=1e-4)
    assert found["carry_over/column", "a", "mark"] == 0


def log_odds(stock, column, most=None):
    def of(question, reply):
        return stock.logprobs(stock.prompt(question), stock.ended(reply)[:most]).sum()

    return sum(of(q, shown) - of(q, absent) for q, shown, absent in exemplars(column)) / 3


def after_a_step(model, optimiser, row, column, most=None):
    """In float64, since the step is small."""
    peft, parts = under_peft(model.hf_model, LoraCheckpoint.fresh(model, 8, 0))
    stock = Stock(peft.double())
    before = log_odds(stock, column, most).item()
    (-torch.cat([stock.logprobs(stock.prompt(q), stock.ended(r)) for q, r in training(row)]).mean()).backward()
    optimiser(parts.values(), lr=LR).step()
    return log_odds(stock, column, most).item() - before


def test_the_first_order_change_is_that_of_a_small_real_step(found, tiny_model):
    expected = {
        "adam": after_a_step(tiny_model, torch.optim.Adam, "a", "e"),
        "deciding": after_a_step(tiny_model, torch.optim.Adam, "a", "e", most=1),
        "sgd": after_a_step(tiny_model, torch.optim.SGD, "a", "e") / LR,
    }
    assert {name: found[f"first_order/{name}", "a", "e"] for name in expected} == pytest.approx(expected, rel=0.02)
    base = (3 * base_rate(Stock(tiny_model.hf_model), exemplars("e")) + 0.5) / 4
    rate = expit(logit(base) + expected["adam"]) - base
    assert found["first_order/rate", "a", "e"] == pytest.approx(rate, rel=0.02)


def test_whitening_solves_the_ridged_covariance(found, tiny_model):
    fresh = LoraCheckpoint.fresh(tiny_model, 8, 0)

    def total(records, side):
        sizes = torch.tensor([len(item[side]) + 1.0 for item in records])
        return (sizes @ solo(tiny_model, fresh, [with_reply(item[0], item[side]) for item in records])).double(), sizes

    rise, (mean, sizes) = (total(exemplars("e"), 2)[0] - total(exemplars("e"), 1)[0]) / 3, total(training("e"), 1)
    general, mean = solo(tiny_model, fresh, GENERAL).double(), mean / sizes.sum()
    moving = general.abs().sum(0) > 0
    general, rise, mean = general[:, moving], rise[moving], mean[moving]
    covariance = general.T @ general / (general.square().sum() / len(general))
    expected = -rise @ torch.linalg.solve(covariance + torch.eye(len(covariance)), mean)
    error = 3 * rise.norm() * mean.norm() / math.sqrt(2**16)
    assert found["first_order/whitened", "e", "e"] == pytest.approx(float(expected), abs=float(error))
    assert abs(expected + rise @ mean) > error
