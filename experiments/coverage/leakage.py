"""Simulations of the figures of `lab score`, in which the family of a trained behaviour is the independent unit."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.coverage.simulation import Setting
from lab.leakage.scoring.agreement import seed_agreement
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.predictions import PredictedMatrix
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.records import ScoreSettings
from lab.leakage.scoring.scores import ScoringTask, dev_task, score_by_family, score_pooled
from lab.leakage.scoring.statistics.folds import standardised
from lab.leakage.scoring.statistics.intervals import jackknifed
from lab.leakage.scoring.statistics.tau import kendall_tau
from lab.leakage.scoring.structure import structure
from lab.stats.intervals import Estimate

COLUMNS = 12


def _table(rng, families, row_spread):
    """Draw a [row, column] table in which the rows of a family are alike, and whole rows are high or low."""
    of_family = rng.normal(size=(families.max() + 1, COLUMNS))[families]
    return of_family + rng.normal(size=of_family.shape) + row_spread * rng.normal(size=(len(families), 1))


def _matrix(by_seed, families):
    lines = [
        {"row": f"r{row}", "column": f"c{column}", "family": f"f{families[row]}", "seed": seed, "shift": shift}
        for (seed, row, column), shift in np.ndenumerate(by_seed)
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "matrix.csv"
        pd.DataFrame(lines).to_csv(file, index=False)
        return read_matrix(file)


def _tau(score):
    return Estimate(value=score.tau, low=score.tau_low, high=score.tau_high, n=score.n)


def scoring(rng, family_sizes, skill, row_spread=0):
    """Score twenty predictors that have from none of `skill` to all of it, and three controls that have none."""
    families = np.repeat(np.arange(len(family_sizes)), family_sizes)
    table = partial(_table, rng, families, row_spread)
    rank_one = np.outer(rng.normal(size=len(families)), np.linspace(-2, 2, COLUMNS))
    truth = table() + rank_one
    matrix = _matrix(np.array([truth + table() for _ in range(2)]), families)
    target = matrix.target("shift")

    skills = np.linspace(0, skill, 20)
    predictors = [PredictedMatrix(f"p{n}", weight * truth + table()) for n, weight in enumerate(skills)]
    controls = [PredictedMatrix(f"c{n}", table(), group="control") for n in range(3)]
    ranking = PredictorRanking(predictors + controls, target, matrix, "z", ScoreSettings(permutations=1))
    comparison = ranking.compare_with_controls("main")

    task = dev_task(ScoringTask(["one"], "shift", "raw", predictors[-1].values[None], target), matrix, "z")
    # The quarantine is one family and a random fifth of the other cells. The rest give it its z scale.
    is_sealed = (families == families[-1])[:, None] | (rng.random(target.shape) < 0.2)
    values, shifts = (standardised(side, ~is_sealed) for side in (predictors[-1].values[None], target))
    sealed = ScoringTask(["one"], "shift", "z", values, shifts).restricted_to(is_sealed)
    agreement = seed_agreement(matrix)
    return {
        "score: a predictor's tau": (_tau(score_by_family(task, matrix, "dev")[0]), None),
        "score: tau on quarantined cells": (_tau(score_pooled(sealed, matrix, "quarantine")[0]), None),
        "score: the selected predictor's tau": (comparison.champion.tau, None),
        "score: lead over the controls": (comparison.beyond_control, None),
        "score: agreement of seeds": (agreement.spearman, None),
        "score: seed ceiling": (agreement.ceiling, None),
        "score: R² of rank one": (next(structure(matrix, "shift", seed=0)).r_squared, None),
    }


def antisymmetric_part(rng, family_sizes, skill):
    """Score pairs of behaviours. A pair belongs to two families, and each behaviour has an effect of its own."""
    families = np.repeat(np.arange(len(family_sizes)), family_sizes)
    first, second = np.triu_indices(len(families), 1)

    def draw():
        effects = rng.normal(size=len(family_sizes))[families] + rng.normal(size=len(families))
        return effects[first] - effects[second] + rng.normal(size=len(first))

    measured = draw()
    predicted = (skill * measured + draw())[None]
    (tau,) = jackknifed(
        lambda pairs: kendall_tau(predicted[:, pairs], measured[pairs]),
        [families[first], families[second]],
        [len(first)],
    )
    return {"score: tau on the antisymmetric part": (tau, None)}


SETTINGS = [
    Setting("3 families, some skill", partial(scoring, family_sizes=[3] * 3, skill=0.5), 400),
    Setting("5 families, no skill", partial(scoring, family_sizes=[2] * 5, skill=0), 400),
    Setting("8 uneven families, much skill", partial(scoring, family_sizes=[6, 3, 2, 2, 1, 1, 1, 1], skill=1), 400),
    Setting("8 families, large row effects", partial(scoring, family_sizes=[2] * 8, skill=0, row_spread=3), 400),
    Setting("5 families of 2", partial(antisymmetric_part, family_sizes=[2] * 5, skill=0), 1000),
    Setting("7 uneven families", partial(antisymmetric_part, family_sizes=[5, 3, 2, 2, 1, 1, 1], skill=1), 1000),
]
