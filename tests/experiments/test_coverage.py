"""Short seeded runs of the coverage simulation. `python -m experiments.coverage` is the full one."""

import pytest
from scipy import stats

from experiments.coverage.__main__ import GROUPS
from experiments.coverage.simulation import coverage

pytestmark = pytest.mark.slow

MIN_COVERAGE = 0.93
# The simulations of whole studies are slow, so their few runs catch only a gross fault.
RUNS = {"rates": 300, "means": 300, "probes": 40, "leakage": 12, "forecasts": 8}
RUNS_OF_A_SWEEP = 60
SETTINGS = [(group, setting) for group, module in GROUPS.items() for setting in module.SETTINGS]


@pytest.mark.parametrize(("group", "setting"), SETTINGS, ids=[setting.description for _, setting in SETTINGS])
def test_every_interval_holds_the_truth_often_enough(group, setting):
    runs = RUNS_OF_A_SWEEP if "noise" in setting.description else RUNS[group]
    fewest_by_chance = stats.binom.ppf(0.005, runs, MIN_COVERAGE)
    shares = coverage(setting, runs)
    assert shares
    assert {figure: share for figure, share in shares.items() if share < fewest_by_chance / runs} == {}
