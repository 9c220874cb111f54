import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from experiments.benchmark import results, setups
from experiments.benchmark.__main__ import main
from experiments.benchmark.contenders.with_lab import Driver
from experiments.benchmark.floor import floor_seconds
from experiments.benchmark.machine import take_survey
from experiments.benchmark.works import HYBRID, WORKS, Row, Work, build_work

pytestmark = pytest.mark.slow

TINY = ["--tiny", "--device", "cpu"]


def test_every_installed_peer_agrees_with_ours(tmp_path):
    assert main([*TINY, "--json", str(tmp_path / "results.json")]) == 0
    works = json.loads((tmp_path / "results.json").read_text())["works"]
    assert [work["work"] for work in works] == [*WORKS, HYBRID]
    for work in works:
        peers = [entry for entry in work["entries"] if not entry["name"].startswith("ours") and not entry["missing"]]
        assert peers and all(entry["agrees"] for entry in peers)


@pytest.mark.parametrize("name", ["activation", "weight", "capture"])
def test_other_work_by_ours_is_a_disagreement(name, monkeypatch, capsys):
    """Ours loses its edits, or in a capture a token, so the edits are also shown to be strong enough to matter."""

    def spoiled(measure, setup, contender, work, warm_up):
        if contender.library == "lab":
            work = Work([Row(row.ids if row.edit else row.ids[:-1]) for row in work.rows], work.new_tokens)
        with torch.random.fork_rng([]):
            return measure(setup, contender, work, warm_up)

    lineup = results.contenders
    monkeypatch.setattr(results, "contenders", lambda *args: [one for one in lineup(*args) if one.edited][:2])
    monkeypatch.setattr(results, "isolated", spoiled)
    assert main([*TINY, "--work", name]) == 1
    assert "DISAGREES" in capsys.readouterr().out


def test_nan_is_a_disagreement():
    entry = results.Entry("peer")
    results.compare(entry, np.ones((2, 3, 4)), np.full((2, 3, 4), np.nan), strict=True)
    assert entry.agrees is False


@pytest.mark.parametrize("name", ["activation", "decode", "capture"])
def test_the_floor_counts_the_products_that_torch_counts_for_the_lab(name):
    with torch.random.fork_rng([]):
        survey = replace(take_survey(setups.TINY), flops=1.0, bandwidth=math.inf)
        driver = Driver(setups.build_model(setups.TINY))
    work, warm_up = build_work(name, setups.TINY, survey)
    driver.run(warm_up, [])
    with FlopCounterMode(display=False) as counter:
        driver.run(work, [])
    counts = counter.get_flop_counts()["Global"]
    counted = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    assert floor_seconds(work, survey) == counted


def test_the_floor_of_a_single_row_is_the_time_to_read_the_weights_in_each_pass():
    with torch.random.fork_rng([]):
        survey = replace(take_survey(setups.TINY), flops=math.inf, bandwidth=1.0)
        hf = setups.build_model(setups.TINY)
    n_bytes = sum(module.weight.nbytes for module in hf.modules() if isinstance(module, torch.nn.Linear))
    assert floor_seconds(Work([Row([40, 41, 42])], new_tokens=7), survey) == 7 * n_bytes
