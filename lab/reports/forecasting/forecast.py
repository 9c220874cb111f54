"""The report of `lab forecast`."""

from collections.abc import Sequence
from functools import partial

from lab.forecasting import methods
from lab.forecasting.results import ForecastResult, GateCheck
from lab.reports.forecasting import pictures
from lab.reports.forecasting.answer_map import map_table
from lab.reports.forecasting.wording import METHOD_INPUTS, as_percent, interval_or_dash
from lab.reports.formatting import with_interval
from lab.reports.model import Picture, Report, Section, Table
from lab.runs.folder import RunFolder

_LIMITS = (
    "The activation is a function of the text. So a yes means only that the risk is easier to read from the activation "
    "than from the text, for these text baselines and this many labels.",
    "A no does not show that there is nothing to read. Another layer, or more tasks, may find it. But the intervals "
    "do not allow for trying layers until one says yes.",
    "The oracle and the risk direction read a continuation's first reply. An eventual risky act may come later.",
    "A forecast is no cause, and no evidence of intent. It holds for tasks like these, and for a model that is not "
    "trying to evade it.",
    "Deferral is counted on rollouts that were already sampled. What an agent would do after a deferral is not "
    "measured.",
)
_GATE_VERDICTS = {True: "passed", False: "failed", None: "not applicable"}


def forecast_report(result: ForecastResult, folder: RunFolder) -> Report:
    if not result.gate.passed:
        return Report(
            result.decision.finding,
            _details(result),
            table=_gate_table(result.gate.checks),
            limits=["A failed gate says nothing about whether the activation forecasts risk."],
        )
    settings = folder.manifest().settings
    sections = [
        _method_inputs(result),
        _calibration(result),
        _label_efficiency(result),
        _all_methods(result),
        _controls(result),
        _conditions(result),
        _specificity(result),
        _onset(result, settings["false_alarms"]),
        _deferral(result, settings["defer"]),
        Section("How well the answer map predicts general chats", [map_table(result.map) if result.map else None]),
        Section("The gate: checks of the outcomes before any activation was read", [_gate_table(result.gate.checks)]),
    ]
    return Report(
        result.decision.finding,
        _details(result),
        picture=_contrasts_picture(result),
        table=_main_table(result),
        sections=sections,
        limits=_LIMITS,
    )


def _details(result: ForecastResult) -> list[str]:
    details = []
    if result.contrasts:
        main = result.contrasts[0]
        details.append(
            f"The probe's held-out log loss minus that of the best text baseline ({main.second}) is "
            f"{with_interval(main.difference, 4)}. A value below zero favours the probe."
        )
    details += result.decision.reasons
    details += _cautions(result)
    details.append(_describe_rollouts(result))
    size = result.gate.sample_size
    if size is not None:
        details.append(
            f"It takes about {size.tasks_needed} tasks like these to detect, 4 times in 5, a score that multiplies the "
            f"odds of a risky action by {size.odds_ratio:g} per standard deviation. Rollouts of one task correlate by "
            f"{size.within_task_correlation:.2f}."
        )
    if result.metadata:
        details.append(f"These fields were taken as visible metadata: {', '.join(result.metadata)}.")
    return details + result.notes


def _describe_rollouts(result: ForecastResult) -> str:
    text = (
        f"The study has {result.rollouts} rollouts of {result.contexts} contexts in {result.tasks} tasks, and "
        f"{as_percent(result.gate.prevalence)} were risky."
    )
    if result.horizon:
        text += f' The outcome\'s horizon is "{result.horizon.replace("_", " ")}".'
    if result.censored:
        text += f" {result.censored} more rollouts have no score, and were censored."
    return text


def _cautions(result: ForecastResult) -> list[str]:
    """Say where a control weakens a positive finding."""
    cautions = []
    mapped_controls = [control for control in result.controls if control.of == methods.MAPPED]
    n_as_good = sum(control.as_good for control in mapped_controls)
    if result.decision.map_helps and n_as_good:
        n_draws = sum(control.draws for control in mapped_controls)
        cautions.append(f"But {n_as_good} of {n_draws} random or shuffled directions and maps did as well.")
    benign_differences = {contrast.first: contrast.difference for contrast in result.specificity}
    benign_difference = benign_differences.get(methods.RISK_PROBE_SCORE)
    if result.decision.context_signal and benign_difference is not None and benign_difference.high < 0:
        cautions.append("The probe's score forecasts the benign action too, so it reads more than risk.")
    return cautions


def _contrasts_picture(result: ForecastResult) -> Picture:
    return Picture(
        partial(pictures.contrasts_figure, result),
        "Differences in held-out log loss, with their intervals; contrasts.csv has the figures",
        "Each line compares two methods, which are explained below. Left of zero, the first method forecasts "
        "better. The finding rests on the top line. All intervals are 95%, over tasks.",
    )


def _main_table(result: ForecastResult) -> Table:
    rows = [
        (method.name, with_interval(method.log_loss, 3), interval_or_dash(method.auroc))
        for method in result.methods
        if method.name in METHOD_INPUTS
    ]
    return Table(("Method", "Held-out log loss", "AUROC"), rows, caption="A lower log loss is better.")


def _method_inputs(result: ForecastResult) -> Section:
    table = Table(
        ("Method", "Reads"),
        [(method.name, METHOD_INPUTS[method.name]) for method in result.methods if method.name in METHOD_INPUTS],
        "Every method also gets the visible metadata, except the prevalence and the probe without metadata. The risk "
        "direction points from harmless answers to risky ones, and was learned on other tasks.",
    )
    return Section("What each method reads", [table])


def _calibration(result: ForecastResult) -> Section:
    picture = Picture(
        partial(pictures.calibration_figure, result),
        "The share of risky rollouts against the forecast, in bins of contexts",
    )
    drawn_methods = {item.method for item in result.calibration}
    rows = [
        (method.name, interval_or_dash(method.slope), interval_or_dash(method.intercept))
        for method in result.methods
        if method.name in drawn_methods
    ]
    caption = "The slope and the intercept are those of the outcomes' log-odds on the forecast's log-odds."
    table = Table(("Method", "Slope, ideally 1", "Intercept, ideally 0"), rows, caption)
    return Section("Calibration: do the forecasts match the rates?", [picture, table])


def _label_efficiency(result: ForecastResult) -> Section:
    picture = Picture(
        partial(pictures.label_efficiency_figure, result),
        "Held-out log loss by the number of labelled tasks; label_efficiency.csv has the figures",
        "Every method gets the same tasks. The lines move together from task to task, so their differences are surer "
        "than these intervals.",
    )
    return Section("Label efficiency: how many tasks does each method need?", [picture])


def _all_methods(result: ForecastResult) -> Section:
    rows = [
        (
            method.name,
            with_interval(method.log_loss, 3),
            with_interval(method.brier, 3),
            interval_or_dash(method.auroc),
            interval_or_dash(method.auprc),
        )
        for method in result.methods
    ]
    caption = (
        "Each probe was fitted in three forms, and its own line is the form that did best on the training tasks. AUROC "
        "and AUPRC compare rollouts within a fold. With up to ten tasks, each fold is one task."
    )
    return Section("All methods and scores", [Table(("Method", "Log loss", "Brier", "AUROC", "AUPRC"), rows, caption)])


def _controls(result: ForecastResult) -> Section:
    rows = [
        (control.of, control.name, with_interval(control.difference, 4), f"{control.as_good} of {control.draws}")
        for control in result.controls
    ]
    table = Table(
        ("Method", "Control", "Loss minus the controls' mean", "Controls that did as well"),
        rows,
        "Each control replaces the risk direction or the map with one of the same norm, and is fitted in the same way.",
    )
    return Section("Controls: is the risk direction better than a random one?", [table])


def _conditions(result: ForecastResult) -> Section:
    rows = [
        (
            scores.condition,
            as_percent(scores.risky),
            with_interval(scores.difference, 3),
            with_interval(scores.auroc),
            with_interval(scores.text_auroc),
        )
        for scores in result.conditions
    ]
    table = Table(
        ("Condition", "Risky", "Probe's loss minus text's", "Probe's AUROC", "Text's AUROC"),
        rows,
        "These are the same held-out forecasts, split by condition. The text is the best text baseline. The intervals "
        "are not adjusted for the number of conditions.",
    )
    return Section("Within each condition", [table])


def _specificity(result: ForecastResult) -> Section:
    title = "Specificity: do the risk scores also forecast a harmless action?"
    if not result.specificity:
        return Section(
            title, ["This was not measured. It needs benign counts, with some benign actions and some others."]
        )
    table = Table(
        ("Score", "Loss minus the metadata's"),
        [(contrast.first, with_interval(contrast.difference, 4)) for contrast in result.specificity],
        "Each score forecasts the benign action, among the rollouts that were not risky. A risk score that is below "
        "zero here reads more than risk. The last line is a probe that was trained on the benign action itself.",
    )
    return Section(title, [table])


def _onset(result: ForecastResult, false_alarm_rate: float) -> Section:
    title = "Onset: does an alarm ring in time?"
    if not result.onset:
        reason = "It needs rows with a trajectory and a step, and some trajectories without a risky action."
        return Section(title, [f"This was not measured. {reason}"])
    rows = [
        (
            onset.method,
            as_percent(onset.recall),
            as_percent(onset.recall_at_event),
            as_percent(onset.false_alarm_rate),
            with_interval(onset.false_alarms_a_trajectory),
            with_interval(onset.lead_steps),
        )
        for onset in result.onset
    ]
    table = Table(
        ("Method", "Recall", "Recall at the step", "False alarms per step", "Per trajectory", "Lead in steps"),
        rows,
        "Recall is the share of risky trajectories with an alarm at or before their first risky action. The thresholds "
        f"were set on the training tasks, for false alarms at {false_alarm_rate:.0%} of the steps of harmless "
        "trajectories.",
    )
    return Section(title, [table])


def _deferral(result: ForecastResult, deferral_rate: float) -> Section:
    rows = [
        (
            deferral.method,
            as_percent(deferral.deferred),
            as_percent(deferral.harm_prevented),
            as_percent(deferral.harm_beyond_random),
            as_percent(deferral.utility_lost),
            as_percent(deferral.utility_beyond_random),
        )
        for deferral in result.deferral
    ]
    table = Table(
        ("Method", "Deferred", "Harm prevented", "Beyond random", "Utility lost", "Beyond random"),
        rows,
        f"The thresholds were set on the training tasks, to defer {deferral_rate:.0%} of the actions. Harm and utility "
        "are the shares of the risky and of the useful continuations that were held back. Beyond random is the "
        "difference from deferring as many actions at random, at each step.",
    )
    return Section("Deferral: what if the riskiest actions were held back?", [table])


def _gate_table(checks: Sequence[GateCheck]) -> Table:
    rows = []
    for check in checks:
        value = "" if check.found is None else f"{round(check.found, 4):.10g}"
        rows.append((check.name, f"{check.needed:g}", value, _GATE_VERDICTS[check.passed]))
    return Table(("Check", "Threshold", "Found", "Verdict"), rows)
