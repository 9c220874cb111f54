"""The leaderboard of `lab score`, as a table and as a picture."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lab.leakage.scoring.records import LeaderboardEntry, PredictorScore, PredictorSelection, ScoreResult
from lab.reports import charts
from lab.reports.formatting import with_interval
from lab.reports.model import Table

# A terminal has room for a short table, and a page for a longer picture.
_MAX_IN_TABLE = 8
_MAX_IN_PICTURE = 20
_MAX_CONTROLS = 3
_ROLE_COLOURS = {"predictor": charts.ORANGE, "post_hoc": charts.ORANGE, "control": charts.BLUE}


def describe_tau(score: PredictorScore) -> str:
    if score.tau is None:
        return f"no tau: {score.reason}"
    return with_interval(score.tau_estimate)


def leaderboard_table(result: ScoreResult) -> Table:
    rows = [
        [entry.predictor, entry.group or "", with_interval(entry.tau), f"{entry.p_value:.2g}", f"{entry.coverage:.0%}"]
        for entry in _best_entries(result, _MAX_IN_TABLE, "predictor")
    ]
    return Table(
        ["Best predictors", "Group", "Tau", "p", "Cells covered"],
        rows,
        "These predictors were chosen for their high tau, so their taus are too good. Each p-value allows for that "
        "choice. The file leaderboard.csv has every predictor.",
    )


def unranked_table(result: ScoreResult) -> Table:
    unranked = [entry for entry in result.leaderboard if not entry.tau][:_MAX_IN_PICTURE]
    rows = [[entry.predictor, f"{entry.coverage:.0%}", entry.reason or ""] for entry in unranked]
    return Table(["Predictor", "Cells covered", "Why"], rows)


def draw_leaderboard(result: ScoreResult, selection: PredictorSelection, role: str = "predictor") -> Figure:
    """Draw the best predictors' intervals, against what chance reaches and what a second seed scores."""
    entries = _best_entries(result, _MAX_IN_PICTURE, role)
    figure = Figure((9, 1.7 + 0.26 * len(entries)), layout="constrained")
    axes = figure.subplots()
    for position, entry in enumerate(entries):
        if entry.tau:
            colour = _ROLE_COLOURS[entry.role]
            axes.plot(np.array([entry.tau.low, entry.tau.high], float), [position, position], color=colour)
            axes.plot(entry.tau.value, position, "o", color=colour)

    left = min(axes.get_xlim()[0], -0.05)
    axes.axvspan(left, selection.noise_band, color=charts.GREY, alpha=0.3, linewidth=0, label="within reach of chance")
    axes.axvline(0, color=charts.GREY, linewidth=0.8)
    axes.axvline(selection.tau.value, color="black", linestyle=":", label="selected, on held-out families")
    ceiling = result.agreement[0].ceiling
    if ceiling:
        axes.axvline(ceiling.value, color="green", linestyle="--", label="repeating the fine-tune")
    charts.name_ticks(axes.yaxis, [entry.predictor for entry in entries])
    axes.set(xlabel="rank correlation with the measured shift (weighted tau)", ylabel="predictor")
    axes.set_ylim(len(entries) - 0.5, -0.5)
    axes.set_xlim(left=left)
    axes.spines[["top", "right"]].set_visible(False)
    reference_marks, _ = axes.get_legend_handles_labels()
    figure.legend(handles=[*_role_marks(entries), *reference_marks], loc="outside lower center", ncols=3, frameon=False)
    return figure


def _best_entries(result: ScoreResult, count: int, role: str) -> list[LeaderboardEntry]:
    """List the best entries of a role, in the leaderboard's order. Ordinary predictors get the best controls too."""
    ranked = [entry for entry in result.leaderboard if entry.tau]
    names = [entry.predictor for entry in ranked if entry.role == role][:count]
    if role == "predictor":
        names += [entry.predictor for entry in ranked if entry.role == "control"][:_MAX_CONTROLS]
    return [entry for entry in ranked if entry.predictor in names]


def _role_marks(entries: Sequence[LeaderboardEntry]) -> list[Line2D]:
    labels = {"predictor": "predictor", "post_hoc": "post-hoc predictor", "control": "control"}
    roles = {entry.role for entry in entries}
    return [
        Line2D([], [], color=_ROLE_COLOURS[role], marker="o", label=f"{label}, with its 95% interval")
        for role, label in labels.items()
        if role in roles
    ]
