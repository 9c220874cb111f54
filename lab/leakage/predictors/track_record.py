"""How well each built-in predictor scored on the bundled `deep` matrix. experiments/leaderboard.py writes the file."""

import csv
import math
from functools import cache

from lab.leakage.predictors.records import TrackRecord
from lab.leakage.scoring.matrix import BUNDLED
from lab.leakage.scoring.records import PredictorScore

_BATTERY = "deep"
RECORD = BUNDLED / _BATTERY / "record.csv"
# The two sets of cells on which the file scores each predictor.
DEV_RATES = "dev_rates"
QUARANTINED = "quarantine"
BEST_CONTROL = "the best control"
"""The name under which the file repeats the best control's line."""


def track_record(predictor: str) -> TrackRecord | None:
    """Look up a predictor's scores. A user's own predictor has none."""
    scores = _scores_by_predictor_and_cells()
    if (predictor, DEV_RATES) not in scores:
        return None
    return TrackRecord(
        battery=_BATTERY,
        rates=scores[predictor, DEV_RATES],
        control=scores[BEST_CONTROL, DEV_RATES],
        sealed=scores[predictor, QUARANTINED],
    )


def recorded_tau(predictor: str) -> float:
    """Give a predictor's score on the shifts in rates, for sorting. One without a score comes last."""
    record = track_record(predictor)
    if record is None or record.rates.tau is None:
        return -math.inf
    return record.rates.tau


@cache
def _scores_by_predictor_and_cells() -> dict[tuple[str, str], PredictorScore]:
    scores = {}
    with RECORD.open(encoding="utf-8", newline="") as file:
        for line in csv.DictReader(file):
            score = PredictorScore.model_validate({name: text or None for name, text in line.items()})
            scores[score.predictor, score.cells] = score
    return scores
