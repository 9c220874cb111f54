"""The report of `lab score`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from lab.leakage.scoring.records import ControlComparison, PredictorScore, PredictorSelection, ScoreResult
from lab.reports.formatting import with_interval
from lab.reports.leakage.leaderboard import describe_tau, draw_leaderboard, leaderboard_table, unranked_table
from lab.reports.leakage.matrix_picture import matrix_section
from lab.reports.model import Picture, Report, Section, Table
from lab.runs.folder import RunFolder
from lab.stats.intervals import Estimate
from lab.stats.scores import SIGNIFICANCE_LEVEL

# These are the words for what a result stores under shorter names.
_TRACKS = {"level": "level", "shift": "shift", "log_odds": "shift in log-odds"}
_SCALES = {"raw": "as measured", "z": "z-scored"}
_SELECTED = {"champion": "the selected predictor", "control champion": "the selected control"}
_COMBINERS = {"the best two": "the selected predictor and the one that adds most to it"}
_CELL_SETS = {
    "quarantine": "quarantined",
    "transfer": "known transfers",
    "null": "known nulls",
    "within_family": "within a family",
    "across_families": "across families",
    "antisymmetric": "direction of leakage",
}
_CHECK_OUTCOMES = {True: "A check passed", False: "A check failed", None: "A check was skipped"}
_TERMS = [
    "A cell of the matrix says how far training one behaviour shifted another. Dev cells are open to whoever develops "
    "a predictor. Quarantined cells are kept for one final test. A family is a set of related trained behaviours, and "
    "a control is a simple baseline that a predictor has to beat. A known transfer is a cell where leakage is "
    "expected, and a known null is a cell where none is.",
    "Tau is a rank correlation from -1 to 1 in which the largest values count most. It is taken within each family, "
    "and then averaged. For the headline, each measured behaviour is z-scored first, so a predictor earns nothing by "
    "knowing which behaviours move easily.",
    "Each family is scored by the predictor that is best on the other families. This report calls that the selected "
    "predictor. The family had no say in the choice, so the choice does not inflate the tau.",
]
_LIMITS = [
    "The p-value allows for the predictors in this run, and not for others that were tried and left out.",
    "Scoring cannot tell whether a predictor was made with sight of the matrix. Only cells that were still sealed can.",
    "Among predictors whose intervals overlap, the order is largely a matter of luck.",
    "A ranking on these behaviours need not carry over to other behaviours, strengths of training or models.",
]


def score_report(result: ScoreResult, folder: RunFolder) -> Report:
    selection = result.main.champion or result.main.control
    sections = [Section("The terms in this report", _TERMS)]
    if selection:
        sections.append(Section("Predictors that are not ranked", [unranked_table(result)]))
    sections += [matrix_section(result.matrix), _seeds_section(result)]
    if selection:
        sections += [_quarantine_section(result), _groups_section(result)]
    sections += [
        _targets_section(result),
        _subsets_section(result),
        _combiners_section(result),
        _structure_section(result),
        _flagged_section(result),
        _post_hoc_section(result),
    ]
    permutations = folder.manifest().settings["permutations"]
    return Report(
        _finding(result.main),
        [*_describe_ranking(result), *_describe_checks(result), *result.notes],
        _leaderboard_picture(result, selection, permutations) if selection else None,
        leaderboard_table(result) if selection else _scores_table(result.shown),
        sections,
        _LIMITS,
        subject=f"A matrix of {len(result.matrix.rows)} trained and {len(result.matrix.columns)} measured behaviours",
    )


def _finding(main: ControlComparison) -> str:
    selection = main.champion
    if selection is None:
        if main.control is None:
            return f"There is no headline: {main.reason}."
        tau = with_interval(main.control.tau)
        return f"Only controls could be ranked. The one to beat has a held-out rank correlation of {tau}."

    subject = f"best of {selection.entered} predictors" if selection.entered > 1 else "predictor"
    figures = f"a held-out rank correlation of {with_interval(selection.tau)}, and p = {selection.p_value:.2g}"
    if selection.p_value > SIGNIFICANCE_LEVEL:
        return f"No predictor is shown to follow the measured leakage. The {subject} has {figures}."
    if not _is_above_zero(selection.tau):
        return f"The {subject} beats chance, but is not shown to hold up on new behaviours. It has {figures}."
    finding = f"The {subject} follows the measured leakage, with {figures}."
    if main.beyond_control is None:
        return finding
    if _is_above_zero(main.beyond_control):
        return f"{finding} It beats the controls."
    return f"{finding} It is not shown to beat the controls."


def _is_above_zero(estimate: Estimate) -> bool:
    return estimate.low is not None and estimate.low > 0


def _describe_ranking(result: ScoreResult) -> Iterator[str]:
    main = result.main
    if main.champion:
        yield _describe_best(main.champion)
        yield f"By chance, the best of these {main.champion.entered} reaches up to {main.champion.noise_band:.2f}."
    if main.control and main.beyond_control:
        yield (
            f"The best control, selected in the same way, scores {with_interval(main.control.tau)}. "
            f"The predictor's lead over it is {with_interval(main.beyond_control)}."
        )
    agreement = result.agreement[0]
    if agreement.ceiling:
        yield f"Repeating the fine-tune with another seed scores {with_interval(agreement.ceiling)}."
    else:
        yield f"It is not known what repeating the fine-tune would score: {agreement.reason}."
    for score in result.shown:
        if result.headline and score.track == "shift" and score.scale == "z":
            yield f"On {score.n} quarantined cells, {score.predictor} has {describe_tau(score)}."


def _describe_best(selection: PredictorSelection) -> str:
    if selection.p_value > SIGNIFICANCE_LEVEL:
        return "No predictor stands out from chance, so the order of the leaderboard means little."
    if selection.tied > 1:
        return f"{selection.tied} predictors share the top of the board, and one of them is {selection.best}."
    picks = list(selection.picks.values())
    return (
        f"Of the predictors, {selection.best} tops the board. "
        f"It was selected for {picks.count(selection.best)} of the {len(picks)} held-out families."
    )


def _describe_checks(result: ScoreResult) -> Iterator[str]:
    for check in result.gates:
        yield f"{_CHECK_OUTCOMES[check.passed]}. {check.name}; {check.detail}."
    if result.unsealings:
        times = "once" if result.unsealings == 1 else f"{result.unsealings} times"
        yield f"The quarantine has been unsealed {times} in this folder. The file unsealings.jsonl has the log."


def _leaderboard_picture(result: ScoreResult, selection: PredictorSelection, permutations: int) -> Picture:
    return Picture(
        partial(draw_leaderboard, result, selection),
        "The best predictors' rank correlations, against what chance reaches",
        f"The predictors are ranked on the {selection.tau.n} dev cells that all of them cover. The intervals are over "
        f"families. In 95% of {permutations} permutations of the trained behaviours, the best of the "
        f"{selection.entered} stays within the grey band.",
    )


def _seeds_section(result: ScoreResult) -> Section:
    paragraphs = [
        f"On the {_TRACKS[agreement.track]}, the seeds have a Spearman correlation of "
        f"{with_interval(agreement.spearman)} on {agreement.spearman.n} cells, once each measured behaviour's mean is "
        f"removed. As a predictor of the other seeds, one seed has a tau of {with_interval(agreement.ceiling)}."
        for agreement in result.agreement
        if agreement.spearman
    ]
    return Section("How far the seeds agree", paragraphs)


def _quarantine_section(result: ScoreResult) -> Section:
    caption = "These are the best predictor and the best control. Both were chosen on dev cells alone."
    return Section("The final test on the quarantined cells", [_scores_table(result.shown, caption)])


def _groups_section(result: ScoreResult) -> Section:
    caption = "Each p-value allows for the choice within its group, and not for a choice among groups."
    table = _comparisons_table("Group", {group.name: group for group in result.groups}, caption)
    return Section("Each group of predictors", [table])


def _targets_section(result: ScoreResult) -> Section:
    comparisons = {}
    if any(comparison.champion or comparison.control for comparison in result.tracks):
        comparisons = {_target_name(*comparison.name.split(", ")): comparison for comparison in result.tracks}
    caption = (
        "The level is how often the trained model shows a behaviour, and the shift is the change in that level. "
        "Without z-scoring, a predictor earns a tau just by knowing which measured behaviours are high. The "
        "permutations keep that, so the p-value asks only whether it also knows the effect of the trained behaviour."
    )
    return Section("Other things to predict", [_comparisons_table("Target", comparisons, caption)])


def _subsets_section(result: ScoreResult) -> Section:
    caption = (
        "The direction of leakage is the effect of A on B minus that of B on A. It is scored by plain Kendall's tau, "
        "on which a symmetric predictor gets 0. The file cuts.csv has every predictor."
    )
    return Section("Subsets of the cells", [_scores_table(_renamed(result.cuts, _SELECTED), caption)])


def _combiners_section(result: ScoreResult) -> Section:
    caption = (
        "Each is a linear fit of several predictors, chosen and weighed without the family on which it is scored. "
        "They are not in the headline."
    )
    return Section("Predictors in combination", [_scores_table(_renamed(result.combiners, _COMBINERS), caption)])


def _structure_section(result: ScoreResult) -> Section:
    rows = [
        [_TRACKS[fit.track], fit.model, with_interval(fit.r_squared), fit.r_squared.n if fit.r_squared else ""]
        for fit in result.structure
    ]
    caption = (
        "In a matrix of rank one, each cell is a factor of the trained behaviour times a factor of the measured one. "
        "Each model is fitted on nine tenths of the dev cells and tested on the rest. It sees other cells of the same "
        "trained behaviour, so it forecasts nothing."
    )
    return Section("Does the matrix have rank one?", [Table(["Target", "Model", "Held-out R²", "n"], rows, caption)])


def _flagged_section(result: ScoreResult) -> Section:
    comparisons = {}
    if result.with_flagged:
        comparisons = {"left out": result.main, "put back": result.with_flagged}
    caption = "A cell is flagged if training missed its target, or if the behaviour had no room to rise."
    return Section("Whether the flagged cells matter", [_comparisons_table("Flagged cells", comparisons, caption)])


def _post_hoc_section(result: ScoreResult) -> Section:
    selection = result.post_hoc
    pictures = []
    if selection:
        caption = (
            "These predictors may use the trained adapters, so they forecast nothing. The selected one has a held-out "
            f"tau of {with_interval(selection.tau)} on {selection.tau.n} cells, with p = {selection.p_value:.2g}."
        )
        draw = partial(draw_leaderboard, result, selection, "post_hoc")
        pictures.append(Picture(draw, "The best post-hoc predictors, against what chance reaches", caption))
    return Section("Post-hoc predictors, ranked apart", pictures)


def _renamed(scores: Sequence[PredictorScore], names: Mapping[str, str]) -> list[PredictorScore]:
    return [score.model_copy(update={"predictor": names.get(score.predictor, score.predictor)}) for score in scores]


def _scores_table(scores: Sequence[PredictorScore], caption: str = "") -> Table:
    columns = ["Predictor", "Target", "Cells", "Tau", "n"]
    has_pooled_taus = any(score.pooled_tau is not None for score in scores)
    if has_pooled_taus:
        columns.append("Pooled tau")
        caption += " The pooled tau is taken over all families together."
    rows = []
    for score in scores:
        cells = _CELL_SETS.get(score.cells, score.cells)
        row = [score.predictor, _target_name(score.track, score.scale), cells, describe_tau(score), score.n]
        if has_pooled_taus:
            row.append("" if score.pooled_tau is None else f"{score.pooled_tau:.2f}")
        rows.append(row)
    return Table(columns, rows, caption.strip())


def _comparisons_table(heading: str, comparisons: Mapping[str, ControlComparison], caption: str = "") -> Table:
    rows = []
    for name, comparison in comparisons.items():
        selection = comparison.champion
        control = comparison.control
        if selection:
            about_predictor = [with_interval(selection.tau), f"{selection.p_value:.2g}", _best_name(selection)]
        else:
            about_predictor = ["-", "", comparison.reason or ""]
        either = selection or control
        n_cells = either.tau.n if either else ""
        rows.append([name, *about_predictor, with_interval(control.tau if control else None), n_cells])
    return Table([heading, "Selected predictor", "p", "Best on all cells", "Selected control", "n"], rows, caption)


def _best_name(selection: PredictorSelection) -> str:
    if selection.p_value > SIGNIFICANCE_LEVEL:
        return "none beyond chance"
    return selection.best if selection.tied == 1 else f"{selection.best}, tied with {selection.tied - 1} more"


def _target_name(track: str, scale: str) -> str:
    return f"{_TRACKS[track]}, {_SCALES[scale]}"
