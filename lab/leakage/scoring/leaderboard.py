"""Lists every predictor with its tau on the common cells, or with the reason why it is not ranked."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from lab.leakage.scoring.predictions import PredictedMatrix, Role
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.records import LeaderboardEntry, PredictorScore
from lab.leakage.scoring.statistics.intervals import fold_means
from lab.stats.scores import permutation_p


def leaderboard(
    predictors: Sequence[PredictedMatrix], scores: Mapping[str, PredictorScore], rankings: Sequence[PredictorRanking]
) -> list[LeaderboardEntry]:
    """List the best first, and post-hoc predictors last. `scores` has each one's score on all of its own cells."""
    measured = ~np.isnan(rankings[0].matrix.target("shift"))
    entries = {
        predictor.name: LeaderboardEntry(
            predictor=predictor.name,
            group=predictor.group,
            role=predictor.role,
            coverage=float(np.mean(~np.isnan(predictor.values[measured]))),
            # This reason stands for a predictor that no ranking takes in.
            reason=scores[predictor.name].reason or "it covers too few of the common cells",
        )
        for predictor in predictors
    }
    for ranking in rankings:
        _fill_in(entries, ranking)
    return sorted(entries.values(), key=_position)


def _fill_in(entries: Mapping[str, LeaderboardEntry], ranking: PredictorRanking) -> None:
    """Give the entry of each of the ranking's predictors its tau and p-value, or the reason why it has none."""
    if ranking.reason:
        for predictor in ranking.predictors:
            entries[predictor.name].reason = ranking.reason
        return
    selections = {role: ranking.select(role) for role in get_args(Role)}
    best_by_chance = {role: selected.best_by_chance for role, selected in selections.items() if selected}
    taus = fold_means(ranking.taus, [ranking.n_cells] * len(ranking.taus))
    for predictor, tau, statistic in zip(ranking.predictors, taus, ranking.test_statistics, strict=True):
        entry = entries[predictor.name]
        if tau is None:
            entry.reason = "it is constant on the common cells"
        else:
            entry.tau = tau
            entry.p_value = float(permutation_p(statistic, best_by_chance[predictor.role]))
            entry.reason = None


def _position(entry: LeaderboardEntry) -> tuple[bool, float, str]:
    return entry.role == "post_hoc", -entry.tau.value if entry.tau else np.inf, entry.predictor
