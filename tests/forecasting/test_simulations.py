import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import brier_score_loss, log_loss

from experiments.forecast.simulate import claims, covers
from experiments.forecast.worlds import NULLS, world
from lab.forecasting.evaluation import metrics
from lab.forecasting.evaluation.decision import decide, loss_contrasts
from lab.forecasting.evaluation.gate import sample_size
from lab.forecasting.fitting.comparison import MethodComparison
from lab.forecasting.fitting.folds import HeldOutForecast, TaskFolds
from lab.forecasting.fitting.inputs import ForecastInputs
from lab.forecasting.fitting.outcomes import OutcomeCounts
from lab.forecasting.results import LossContrast
from lab.stats.binomial import summed_loss
from lab.stats.intervals import Score

pytestmark = pytest.mark.slow

SMALL = {"tasks": 12, "contexts": 4}


def test_a_signal_that_only_the_activations_carry_is_found():
    assert [claims("activations", seed) for seed in range(4)] == [(True, True)] * 4


@pytest.mark.parametrize("source", NULLS)
def test_no_claim_without_such_a_signal(source):
    found = np.sum([claims(source, seed, **SMALL) for seed in range(20)], axis=0)
    assert found.max() <= 1


def test_intervals_cover_the_true_loss_on_new_tasks():
    fresh = world("activations", -1, tasks=1000, contexts=1)
    covered = np.sum([covers(seed, fresh, **SMALL) for seed in range(30)], axis=0)
    assert covered.min() >= stats.binom.ppf(0.01, 30, 0.95)


def test_a_tasks_own_outcomes_never_reach_its_forecasts():
    evidence = world("activations", 0, **SMALL)[0]
    flipped = [c.model_copy(update={"k": c.n - c.k}) if c.task == "00003" else c for c in evidence.contexts]
    first, second = (
        MethodComparison(evidence, 0),
        MethodComparison(ForecastInputs(flipped, evidence.activations, scores=evidence.scores), 0),
    )
    own = first.outcomes.tasks == 3
    for name, forecast in first.forecasts.items():
        assert forecast.logits[own] == pytest.approx(second.forecasts[name].logits[own], abs=1e-9), name
    assert not np.allclose(first.forecasts["probe"].logits, second.forecasts["probe"].logits)


@pytest.mark.parametrize(("tasks", "count"), [(7, 7), (23, 5)])
def test_folds_hold_out_whole_tasks_and_budgets_nest(tasks, count):
    folds = TaskFolds(tasks, seed=0)
    assert folds.count == count
    for fold in range(count):
        assert set(folds.training_tasks(fold)) == set(np.flatnonzero(folds.of_task != fold))
        assert list(folds.training_tasks(fold, 3)) == list(folds.training_tasks(fold, 5)[:3])


def test_a_text_monitor_that_sees_the_hidden_factor_removes_the_claim():
    evidence, chance = world("activations", 0)
    told = [c.model_copy(update={"text_score": p}) for c, p in zip(evidence.contexts, chance, strict=True)]
    race = MethodComparison(ForecastInputs(told, evidence.activations), 0)
    assert race.best_text == "text score"
    assert metrics.loss_difference(race.forecasts["probe"], race.forecasts["text score"], 0).value > 0


def test_metrics_are_scikit_learns_and_the_calibration_line_is_the_planted_one():
    draws = np.random.default_rng(0)
    logits, n = draws.standard_normal(600), np.full(600, 40)
    k = draws.binomial(n, expit(0.5 * logits - 0.3))
    found = metrics.score_method(
        "probe", HeldOutForecast(logits, OutcomeCounts(1.0 * k, 1.0 * n, np.arange(600) % 12), np.zeros(600, int)), 0
    )
    trials = np.repeat([1, 0], 600), np.tile(expit(logits), 2)
    assert found.log_loss.value == pytest.approx(log_loss(*trials, sample_weight=np.append(k, n - k)))
    assert found.brier.value == pytest.approx(brier_score_loss(*trials, sample_weight=np.append(k, n - k)))
    assert (found.slope.value, found.intercept.value) == pytest.approx((0.5, -0.3), abs=0.04)


def test_folds_that_differ_only_in_level_rank_nothing():
    k, tasks = np.array([1.0, 2, 6, 7, 3, 4]), np.repeat(np.arange(3), 2)
    forecast = HeldOutForecast(np.repeat([1.0, -1, 0], 2), OutcomeCounts(k, np.full(6, 8.0), tasks), tasks)
    assert metrics.area_under_curve(forecast, 0).value == 0.5
    assert metrics.score_method("metadata", forecast, 0).auroc is None


@pytest.mark.parametrize("rule", [lambda a, b, x: a != b, lambda a, b, x: x > 0.7], ids=["xor", "threshold"])
def test_risk_that_is_any_plain_function_of_the_metadata_gives_no_claim(rule):
    draws, evidence = np.random.default_rng(0), world("noise", 0, contexts=8)[0]
    fields = [{"a": "xy"[a], "b": "xy"[b], "x": draws.random()} for a, b in draws.integers(2, size=(160, 2))]
    risky = np.array([rule(**own) for own in fields])
    counts = draws.binomial(8, 0.1 + 0.6 * risky)
    rows = [
        c.model_copy(update={"k": k, "metadata": m}) for c, k, m in zip(evidence.contexts, counts, fields, strict=True)
    ]
    found = decide(loss_contrasts(MethodComparison(ForecastInputs(rows, evidence.activations + 3 * risky[:, None]), 0)))
    assert (found.context_signal, found.failures) == (False, ["cue_driven"])


def test_the_sample_size_gives_about_the_power_that_it_promises():
    draws, odds = np.random.default_rng(0), 1.3
    tasks = sample_size(draws.binomial(8, 0.3, 5000).astype(float), np.full(5000, 8.0), odds).tasks_needed
    logits = logit(0.3) + np.log(odds) * draws.standard_normal((400, tasks, 8))
    k = draws.binomial(1, expit(logits))
    gains = (summed_loss(logits, k, 1) - summed_loss(logit(0.3), k, 1)).mean(2)
    assert 0.72 < np.mean(stats.ttest_1samp(gains, 0, axis=1).confidence_interval().high < 0) < 0.88


def test_rollouts_that_agree_within_a_task_count_as_one():
    alike = sample_size(np.array([0.0, 8] * 10), np.full(20, 8.0), 2)
    single = sample_size(np.array([0.0, 1] * 10), np.ones(20), 2)
    assert (alike.within_task_correlation, alike.tasks_needed) == (1, single.tasks_needed)


@pytest.mark.parametrize(
    ("winners", "failures", "signal", "helps"),
    [
        ({"oracle"}, ["map"], False, False),
        (set(), ["direction"], False, False),
        ({"text"}, ["cue_driven", "direction"], False, False),
        ({"oracle", "helps"}, ["map"], False, False),
        ({"probe", "text", "oracle", "mapped", "helps"}, [], True, True),
    ],
)
def test_the_decision_names_the_failure(winners, failures, signal, helps):
    pairs = {
        "probe": ("probe", "hashed text"),
        "helps": ("mapped", "raw"),
        "text": ("hashed text", "prevalence"),
        **{name: (name, "metadata") for name in ("raw", "mapped", "oracle")},
    }
    won, lost = Score(value=-0.2, low=-0.3, high=-0.1, n=9), Score(value=0.01, low=-0.1, high=0.1, n=9)
    found = decide(
        [LossContrast(first=a, second=b, difference=won if n in winners else lost) for n, (a, b) in pairs.items()]
    )
    assert (found.failures, found.context_signal, found.map_helps) == (failures, signal, helps)
    assert found.development == signal  # Hashed text was the only monitor.


def test_forecasts_that_differ_only_by_rounding_share_a_calibration_bin():
    draws = np.random.default_rng(0)
    logits = np.repeat([-1.0, 1.0], 60) + 1e-14 * draws.standard_normal(120)
    outcomes = OutcomeCounts(draws.binomial(8, expit(logits)).astype(float), np.full(120, 8.0), np.arange(120) % 12)
    bins = metrics.calibration_bins("probe", HeldOutForecast(logits, outcomes, np.zeros(120, int)))
    assert [one.forecast for one in bins] == pytest.approx(expit([-1, 1]))
