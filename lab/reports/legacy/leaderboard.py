"""What the page and the terminal say about a run of `lab score`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lab.leakage.scoring.records import SIGNIFICANT, Champion, Contest, Entry, Estimate, Scored, ScoreResult
from lab.reports.legacy.drawing import BLUE, GREY, ORANGE
from lab.reports.legacy.matrix_picture import name_ticks, with_names
from lab.reports.legacy.summary import Summary, Table
from lab.runs.folder import RunFolder

_IN_TABLE, _IN_PICTURE, _CONTROLS = 8, 20, 3


def summary(run: RunFolder) -> Summary:
    result = run.result(ScoreResult)
    main, details = result.main, []
    if main.champion:
        band = f"By chance, the best of these {main.champion.entered} reaches up to {main.champion.noise_band:.2f}."
        details.append(f"{_about_top(main.champion)} {band}")
    if main.control and main.beyond_control:
        lead = f"The champion's lead over it is {figure(main.beyond_control)}"
        details.append(f"The best control, picked in the same way, has {figure(main.control.tau)}. {lead}.")
    for found in result.agreement[:1]:
        measured = f"The seed ceiling is {figure(found.ceiling)}: the tau of one seed as a predictor of the others."
        details.append(measured if found.ceiling else f"There is no seed ceiling: {found.reason}.")
    for line in result.shown if result.headline else ():
        if (line.track, line.scale) == ("shift", "z"):
            details.append(f"On {line.n} quarantined cells, {line.predictor} has {tau_of(line)}.")
    verdicts = {True: "Gate passed", False: "Gate failed", None: "Gate skipped"}
    details += [f"{verdicts[gate.passed]}. {gate.name}; {gate.detail}." for gate in result.gates]
    if result.unsealings:
        times = "once" if result.unsealings == 1 else f"{result.unsealings} times"
        details.append(f"The quarantine has been unsealed {times} in this folder; unsealings.jsonl has the log.")
    table = ranking(leaders(result, _IN_TABLE)) if result.headline else scores(result.shown)
    return Summary(result, _finding(result), details + result.notes, table if table.rows else None)


def _about_top(champion: Champion) -> str:
    if champion.p_value > SIGNIFICANT:
        return "No predictor stands out from chance, so the order of the board means little."
    if champion.tied > 1:
        return f"{champion.tied} predictors share the top of the board, {champion.best} among them."
    picks = list(champion.picks.values())
    return f"{champion.best} tops the board, and was picked in {picks.count(champion.best)} of {len(picks)} folds."


def _top_name(champion: Champion) -> str:
    if champion.p_value > SIGNIFICANT:
        return "none beyond chance"
    return champion.best if champion.tied == 1 else f"{champion.best}, tied with {champion.tied - 1} more"


def _finding(result: ScoreResult) -> str:
    ours, control, gap = result.main.champion, result.main.control, result.main.beyond_control
    if not ours:
        if control:
            return f"Only controls could be ranked. The one to beat has a held-out tau of {figure(control.tau)}."
        return f"There is no headline: {result.main.reason}."
    figures = f"held-out tau {figure(ours.tau)}, p = {ours.p_value:.2g}"
    if ours.p_value > SIGNIFICANT:
        return f"No predictor is shown to follow the measured leakage. The champion of {ours.entered} has a {figures}."
    if (ours.tau.low or 0) <= 0:
        return (
            f"The best of {ours.entered} predictors is beyond chance, but picking one is not shown to pay: {figures}."
        )
    beaten = gap and gap.low is not None and gap.low > 0
    against = "" if not gap else " It beats the controls." if beaten else " It is not shown to beat the controls."
    return f"The champion of {ours.entered} follows the measured leakage: {figures}.{against}"


def figure(value: Estimate | None) -> str:
    if value is None:
        return "not measured"
    return f"{value.value:z.2f}" + ("" if value.low is None else f" ({value.low:z.2f} to {value.high:z.2f})")


def leaders(result: ScoreResult, most: int, role: str = "predictor") -> list[Entry]:
    """The best of a role, and beside ordinary predictors the best controls."""
    ranked = [entry for entry in result.leaderboard if entry.tau]
    controls = [entry for entry in ranked if entry.role == "control" and role == "predictor"][:_CONTROLS]
    shown = {entry.predictor for entry in [entry for entry in ranked if entry.role == role][:most] + controls}
    return [entry for entry in ranked if entry.predictor in shown]


def ranking(entries: Sequence[Entry]) -> Table:
    rows = [(e.predictor, e.group or "", figure(e.tau), f"{e.p_value:.2g}", f"{e.coverage:.0%}") for e in entries]
    return Table(("Top predictors, biased upward", "Group", "Tau", "p", "Coverage"), rows)


def unranked(result: ScoreResult) -> Table:
    left = [entry for entry in result.leaderboard if not entry.tau][:_IN_PICTURE]
    return Table(("Not ranked", "Coverage", "Why"), [(e.predictor, f"{e.coverage:.0%}", e.reason or "") for e in left])


def scores(lines: Sequence[Scored]) -> Table:
    pooled = any(line.pooled_tau is not None for line in lines)
    rows = [
        (line.predictor, f"{line.track}, {line.scale}", line.cells.replace("_", " "), tau_of(line), str(line.n))
        + ("" if line.pooled_tau is None else f"{line.pooled_tau:.2f}",) * pooled
        for line in lines
    ]
    return Table(("Predictor", "Target", "Cells", "Tau", "n") + ("Pooled",) * pooled, rows)


def contests(heading: str, found: Sequence[Contest]) -> Table:
    def cells(contest: Contest) -> tuple[str, ...]:
        ours, control = contest.champion, contest.control
        champion = (
            (figure(ours.tau), f"{ours.p_value:.2g}", _top_name(ours)) if ours else ("no tau", "", contest.reason or "")
        )
        either = ours or control
        return contest.name, *champion, figure(control.tau if control else None), str(either.tau.n if either else "")

    return Table((heading, "Champion, held out", "p", "Top of the board", "Control", "n"), list(map(cells, found)))


def structure(result: ScoreResult) -> Table:
    found = [(item, item.r_squared) for item in result.structure]
    rows = [(item.track, item.model, figure(fit), str(fit.n if fit else "")) for item, fit in found]
    return Table(("Target", "Model", "Held-out R²", "n"), rows)


def tau_of(line: Scored) -> str:
    if line.tau is None:
        return f"no tau: {line.reason}"
    return figure(Estimate(value=line.tau, low=line.tau_low, high=line.tau_high, n=line.n))


def board(result: ScoreResult, field: Champion, role: str = "predictor") -> str:
    entries = leaders(result, _IN_PICTURE, role)
    drawn = Figure((9, 1.5 + 0.26 * len(entries)), layout="constrained")
    axes = drawn.subplots()
    for place, entry in enumerate(entries):
        if tau := entry.tau:
            colour = BLUE if entry.role == "control" else ORANGE
            axes.plot(np.array([tau.low, tau.high], float), [place, place], color=colour)
            axes.plot(tau.value, place, "o", color=colour)
    left = min(axes.get_xlim()[0], -0.05)
    keys = [axes.axvspan(left, field.noise_band, color=GREY, alpha=0.3, linewidth=0, label="noise band")]
    axes.axvline(0, color=GREY, linewidth=0.8)
    marks = [axes.axvline(field.tau.value, color="black", linestyle=":", label="champion, held out")]
    if ceiling := result.agreement[0].ceiling:
        marks.append(axes.axvline(ceiling.value, color="green", linestyle="--", label="seed ceiling"))
    if any(entry.role == "control" for entry in entries):
        marks.append(Line2D([], [], color=BLUE, marker="o", label="control"))
    name_ticks(axes.yaxis, [entry.predictor for entry in entries])
    axes.set(xlabel="weighted tau on the z-scored shift, mean over families", ylim=(len(entries) - 0.5, -0.5))
    axes.set_xlim(left=left)
    axes.spines[["top", "right"]].set_visible(False)
    drawn.legend(handles=[*keys, *marks], loc="outside lower center", ncols=4, frameon=False)
    return with_names(drawn)
