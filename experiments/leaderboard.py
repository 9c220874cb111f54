"""Scores predictions on the `deep` matrix, prints the leaderboard, and writes the record that `--data` quotes.

It reads the quarantined cells. Run: python -m experiments.leaderboard RUN [RUN ...], with runs of `lab predict`.
"""

import sys
from pathlib import Path

import pandas as pd

import lab
from lab.leakage.predictors.records import PREDICTIONS_FILE
from lab.leakage.predictors.track_record import BEST_CONTROL, DEV_RATES, QUARANTINED, RECORD
from lab.leakage.scoring.records import PredictorScore, ScoreResult
from lab.reports.formatting import with_interval

OUT = "runs/leaderboard-deep"


def shift_scores(result: ScoreResult, scale: str, cells: str) -> dict[str, PredictorScore]:
    scores = [score for score in result.scores if (score.track, score.scale, score.cells) == ("shift", scale, cells)]
    return {score.predictor: score for score in scores}


def print_race(result: ScoreResult, seconds: dict[str, float]) -> None:
    """Print each predictor's best variant, with its scores and its cost."""
    raw_scores = shift_scores(result, "raw", "dev")
    quarantine_scores = shift_scores(result, "z", QUARANTINED)
    printed = set()
    for entry in result.leaderboard:
        method = entry.predictor.partition("/")[0]
        if entry.tau and method not in printed:
            printed.add(method)
            taus = [
                entry.tau,
                quarantine_scores[entry.predictor].tau_estimate,
                raw_scores[entry.predictor].tau_estimate,
            ]
            cells = [entry.group, f"`{entry.predictor}`", *map(with_interval, taus), f"{seconds.get(method, 0):.0f}"]
            print("|", " | ".join(map(str, cells)), "|")


def write_record(result: ScoreResult) -> None:
    rate_scores = [
        score.model_copy(update={"cells": DEV_RATES}) for score in shift_scores(result, "raw", "dev").values()
    ]
    quarantine_scores = list(shift_scores(result, "z", QUARANTINED).values())
    controls = {entry.predictor for entry in result.leaderboard if entry.role == "control"}
    control_scores = [score for score in rate_scores if score.predictor in controls]
    best_control = max(control_scores, key=lambda score: score.tau or 0)
    lines = [best_control.model_copy(update={"predictor": BEST_CONTROL})]
    # The geometry has most of the variants, and never ranks a user's data.
    lines += [score for score in rate_scores + quarantine_scores if not score.predictor.startswith("geometry/")]
    record = pd.DataFrame(map(dict, lines)).drop(columns=["pooled_tau", "spearman", "r_squared", "coverage"])
    record.round(4).to_csv(RECORD, index=False)


def main(runs: list[str]) -> None:
    result = lab.score("deep", [Path(run) / PREDICTIONS_FILE for run in runs], OUT, unseal=True)
    print(result.headline, lab.report(OUT))
    print_race(result, {summary.name: summary.seconds for run in runs for summary in lab.read_result(run).predictors})
    write_record(result)


if __name__ == "__main__":
    main(sys.argv[1:])
