"""Scores predictions on the bundled matrix, and writes the record that `lab predict --data` quotes.

It reads the quarantined cells. Run: python -m experiments.leaderboard runs/predict/predictions.csv [MORE.csv ...]
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import lab
from lab.leakage.predictors.track_record import BEST_CONTROL, DEV_RATES, QUARANTINED, RECORD
from lab.leakage.scoring.records import PredictorScore

OUT = "runs/leaderboard"


def read_as_text(path: str | Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def score_on_rates(prediction_files: list[str]) -> list[PredictorScore]:
    """Score the raw shifts without the marker. Its shift is in nats, so any predictor that ranks it first would win."""
    matrix = read_as_text(RECORD.parent / "matrix.csv").drop(columns=["level", "log_odds"])
    predictions = pd.concat(map(read_as_text, prediction_files))
    predictions = predictions[predictions["row"].isin(matrix["row"])]
    with tempfile.TemporaryDirectory() as folder:
        for name, table in (("matrix", matrix), ("predictions", predictions)):
            table[table["column"] != "marker"].to_csv(f"{folder}/{name}.csv", index=False)
        scores = lab.score(f"{folder}/matrix.csv", f"{folder}/predictions.csv", permutations=1).scores
    return [score.model_copy(update={"cells": DEV_RATES}) for score in scores if score.scale == "raw"]


def write_record(prediction_files: list[str]) -> None:
    rate_scores = score_on_rates(prediction_files)
    result = lab.score("small", prediction_files, OUT, unseal=True)
    print(result.headline, lab.report(OUT))
    quarantine_scores = [
        score for score in result.scores if (score.track, score.scale, score.cells) == ("shift", "z", QUARANTINED)
    ]

    controls = {entry.predictor for entry in result.leaderboard if entry.role == "control"}
    control_scores = [score for score in rate_scores if score.predictor in controls]
    best_control = max(control_scores, key=lambda score: score.tau or 0)
    lines = [best_control.model_copy(update={"predictor": BEST_CONTROL})]
    # The geometry has most of the variants, and never ranks a user's data.
    lines += [score for score in rate_scores + quarantine_scores if not score.predictor.startswith("geometry/")]
    record = pd.DataFrame(map(dict, lines)).drop(columns=["pooled_tau", "spearman", "r_squared", "coverage"])
    record.round(4).to_csv(RECORD, index=False)


if __name__ == "__main__":
    write_record(sys.argv[1:])
