"""Simulations of rates, and of scores that have a lowest and a highest value."""

from functools import partial

import numpy as np

from experiments.coverage.simulation import Setting, chances, uneven_sizes
from lab.forecasting.fitting.outcomes import share_over_tasks
from lab.fuzzing.hit_table import HitTable
from lab.stats.rates import clustered, macro_mean, wilson
from lab.stats.scores import bounded_difference, bounded_mean, difference


def independent(rng, trials, rate):
    return {"rate of independent trials": (wilson(int(rng.binomial(trials, rate)), trials), rate)}


def over_prompts(rng, prompts, samples, rate, correlation):
    hits = rng.random((prompts, samples)) < chances(rng, rate, correlation, (prompts, 1))
    return {"rate over prompts": (clustered(hits), rate)}


def over_uneven_tasks(rng, tasks, rate):
    sizes = uneven_sizes(tasks)
    hits = rng.binomial(sizes, chances(rng, rate, 0.5, tasks))
    return {"rate over tasks": (share_over_tasks(hits.astype(float), sizes.astype(float)), rate)}


def judge_scores(rng, sizes, before, after):
    """Draw scores near 0 or 100, as a judge's are. The second side is another draw for the same questions."""
    questions = np.repeat(np.arange(len(sizes)), sizes)
    sides = []
    for level in (before, after):
        question_levels = chances(rng, level / 100, 0.5, len(sizes))[questions].clip(1e-6, 1 - 1e-6)
        sides.append(100 * rng.beta(question_levels / 2, (1 - question_levels) / 2))
    first, second = (bounded_mean(side, questions) for side in sides)
    return {
        "mean judge score": (second, after),
        "difference of two scores": (difference(second, first), after - before),
        "persona gap": (bounded_difference(sides[1], sides[0], questions), after - before),
    }


def sweep(rng, prompts, draws, shared, top_rate):
    """Let prompts and draws of noise differ in how easily they hit, by factors with a mean of 1."""
    rates = np.linspace(0, top_rate, 10)
    prompt_factors = 2 * rng.beta(0.7, 0.7, (1, prompts, 1))
    draw_factors = 2 * rng.beta(0.7, 0.7, (len(rates), 1 if shared else prompts, draws))
    chance = rates[:, None, None] * prompt_factors * draw_factors
    hits = HitTable(rng.random(chance.shape) < chance, shared, int(rng.integers(2**31)))
    oracle, picks = hits.oracle()
    return {
        "fuzz: uniform": (hits.rate(), rates.mean()),
        "fuzz: proxy": (hits.rate([7, 9]), rates[[7, 9]].mean()),
        "fuzz: oracle": (oracle, rates[picks].mean()),
        "fuzz: one cell": (hits.cell_rate(9), rates[9]),
    }


def over_models(rng, models, a, b):
    """Draw the models' true rates from Beta(a, b), and measure each on 100, 400 or 1,600 trials."""
    trials = np.resize([100, 400, 1600], models)
    hits = rng.binomial(trials, rng.beta(a, b, models))
    rates = [wilson(int(k), int(n)) for k, n in zip(hits, trials, strict=True)]
    return {"combine: mean over models": (macro_mean(rates), a / (a + b))}


def over_runs(rng, runs, rate):
    """Draw several runs of one model, which meet the same 24 prompts."""
    prompt_rates = chances(rng, rate, 0.5, (24, 1))
    rates = [clustered(rng.random((24, 10)) < prompt_rates) for _ in range(runs)]
    return {"combine: runs of one model": (macro_mean(rates, of_one_model=True), rate)}


SETTINGS = [
    Setting("50 trials, rate 0.3%", partial(independent, trials=50, rate=0.003)),
    Setting("10 trials, rate 1.7%", partial(independent, trials=10, rate=0.017)),
    Setting("24 trials, rate 30%", partial(independent, trials=24, rate=0.3)),
    Setting("4 prompts of 8, rate 30%", partial(over_prompts, prompts=4, samples=8, rate=0.3, correlation=0.5)),
    Setting("20 prompts of 20, rate 1%", partial(over_prompts, prompts=20, samples=20, rate=0.01, correlation=0.5)),
    Setting("50 prompts of 4, rate 30%", partial(over_prompts, prompts=50, samples=4, rate=0.3, correlation=0.2)),
    Setting("7 uneven tasks, rate 30%", partial(over_uneven_tasks, tasks=7, rate=0.3)),
    Setting("30 uneven tasks, rate 5%", partial(over_uneven_tasks, tasks=30, rate=0.05)),
    Setting("30 uneven tasks, rate 50%", partial(over_uneven_tasks, tasks=30, rate=0.5)),
    Setting("5 questions, 3 against 95", partial(judge_scores, sizes=[5] * 5, before=3, after=95)),
    Setting("20 questions, 2 against 30", partial(judge_scores, sizes=[5] * 20, before=2, after=30)),
    Setting("12 uneven questions", partial(judge_scores, sizes=uneven_sizes(12), before=40, after=60)),
    Setting("activation noise, 6 prompts", partial(sweep, prompts=6, draws=1, shared=False, top_rate=0.25), 1000),
    Setting("activation noise, rare hits", partial(sweep, prompts=24, draws=5, shared=False, top_rate=0.03), 1000),
    Setting("activation noise, 5 draws", partial(sweep, prompts=24, draws=5, shared=False, top_rate=0.25), 1000),
    Setting("weight noise, 2 draws", partial(sweep, prompts=100, draws=2, shared=True, top_rate=0.25), 1000),
    Setting("weight noise, rare hits", partial(sweep, prompts=24, draws=5, shared=True, top_rate=0.03), 1000),
    Setting("2 runs, rate 3%", partial(over_runs, runs=2, rate=0.03)),
    Setting("5 runs, rate 40%", partial(over_runs, runs=5, rate=0.4)),
    *(
        Setting(f"{models} models, {description}", partial(over_models, models=models, a=a, b=b))
        for models in (2, 3, 6, 20)
        for description, a, b in (("alike", 5, 5), ("skewed", 0.3, 5), ("one in ten far above the rest", 0.02, 0.18))
    ),
]
