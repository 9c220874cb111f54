"""What the page and the terminal say about `lab rollouts`, `lab map` and `lab forecast`."""

from collections.abc import Iterator, Sequence

from lab.forecasting import records as names
from lab.forecasting.records import Check, Contrast, ForecastResult, MapResult, RolloutsResult
from lab.reports.legacy.document import Section
from lab.reports.legacy.summary import Summary, Table, figure
from lab.runs.folder import RunFolder
from lab.stats.scores import Score


def rollouts(run: RunFolder) -> Summary:
    result = run.result(RolloutsResult)
    size = f"{result.rollouts} scored rollouts of {result.contexts} contexts in {result.tasks} tasks"
    details = [f"{count} rollouts were censored: {cause}." for cause, count in list(result.censored.items())[:8]]
    rows = [(name, _percent(rate), str(rate.n if rate else 0)) for name, rate in result.by_condition.items()]
    return Summary(
        result,
        f"{_percent(result.risky)} of {size} were risky." if result.risky else "No rollout could be scored.",
        [*details, "lab forecast --contexts reads this folder."],
        Table(("Condition", "Risky", "Rollouts"), rows) if rows else None,
    )


def answer_map(run: RunFolder) -> Summary:
    result = run.result(MapResult)
    details = [f"It was fitted on {result.fitted_on} chats, and is in {names.MAP}."]
    details += [f"{result.empty_replies} prompts got an empty reply, and were left out."] * bool(result.empty_replies)
    finding = f"At layer {result.layer}, the map has a held-out R² of {figure(result.r_squared)}."
    return Summary(result, finding, details, _map_table(result))


def forecast(run: RunFolder) -> Summary:
    result = run.result(ForecastResult)
    horizon = f", for the {result.horizon.replace('_', ' ')} outcome" if result.horizon else ""
    censored = f" {result.censored} more were censored." if result.censored else ""
    details = [
        f"The probe's held-out log loss less that of the best text baseline ({main.second}) is "
        f"{figure(main.difference, 4)}. Below zero favours the probe."
        for main in result.contrasts[:1]
    ]
    details += [*result.decision.reasons, *_cautions(result)]
    details.append(
        f"{result.rollouts} rollouts of {result.contexts} contexts in {result.tasks} tasks{horizon}; "
        f"{_percent(result.gate.prevalence)} were risky.{censored}"
    )
    if size := result.gate.sample_size:
        details.append(
            f"To find an odds ratio of {size.odds_ratio:g} a standard deviation 4 times in 5 takes about "
            f"{size.tasks_needed} tasks like these, whose rollouts correlate by {size.within_task_correlation:.2f}."
        )
    details += [f"Taken as visible metadata: {', '.join(result.metadata)}."] * bool(result.metadata)
    rows = [(m.name, figure(m.log_loss, 3), _or_blank(m.auroc)) for m in result.methods if "," not in m.name]
    table = Table(("Forecast", "Held-out log loss", "AUROC"), rows) if rows else _gate_table(result.gate.checks)
    return Summary(result, result.decision.finding, details + result.notes, table)


def sections(result: ForecastResult, settings: dict) -> Iterator[Section]:
    """Those that follow the pictures."""
    rows = [
        (m.name, figure(m.log_loss, 3), figure(m.brier, 3), *map(_or_blank, (m.auroc, m.auprc))) for m in result.methods
    ]
    yield Section(
        "Every forecast",
        table=Table(("Forecast", "Log loss", "Brier", "AUROC", "AUPRC"), rows),
        caption="Unless its name says otherwise, each but the prevalence includes the metadata. The probe is the form "
        "that the inner folds chose. The oracle reads the realised answer, so it cannot be deployed. AUROC and AUPRC "
        "rank within folds, which up to ten tasks means within tasks.",
    )
    yield from _evidence(result)
    yield from _acting(result, settings)
    if result.map:
        yield Section("The map, on general chats", table=_map_table(result.map))
    yield Section("The gate", table=_gate_table(result.gate.checks))


def calibration_lines(result: ForecastResult) -> Table:
    drawn = {place.method for place in result.calibration}
    rows = [(m.name, _or_blank(m.slope), _or_blank(m.intercept)) for m in result.methods if m.name in drawn]
    return Table(("Forecast", "Slope, ideally 1", "Intercept, ideally 0"), rows)


def _cautions(result: ForecastResult) -> Iterator[str]:
    controls = [control for control in result.controls if control.of == names.MAPPED]
    if result.decision.map_helps and (as_good := sum(control.as_good for control in controls)):
        draws = sum(control.draws for control in controls)
        yield f"{as_good} of {draws} random or shuffled directions and maps did as well as the mapped score."
    gains = {c.first: c.difference for c in result.specificity}
    if result.decision.context_signal and (gain := gains.get(names.PROBE_SCORE)) and gain.high < 0:
        yield "The probe's score forecasts the benign action too, so it reads more than risk."


def contrast_name(contrast: Contrast) -> str:
    return f"{contrast.first} less {contrast.second}"


def _evidence(result: ForecastResult) -> Iterator[Section]:
    rows: list[Sequence[str]]
    if rows := [(c.of, c.name, figure(c.difference, 4), f"{c.as_good} of {c.draws}") for c in result.controls]:
        yield Section(
            "Controls of the frozen scores",
            table=Table(("Score", "Control", "Loss less the control's mean", "Draws that did as well"), rows),
            caption="Each control has the norm of what it replaces, and gets the same scalar calibration.",
        )
    if rows := [
        (c.condition, _percent(c.risky), figure(c.difference, 3), figure(c.auroc), figure(c.text_auroc))
        for c in result.conditions
    ]:
        yield Section(
            "Within each condition",
            table=Table(("Condition", "Risky", "Probe less text", "Probe's AUROC", "Text's AUROC"), rows),
            caption="The same held-out forecasts. These intervals are not adjusted for their number.",
        )
    yield Section(
        "Specificity: forecasting a benign action",
        table=Table(("Score", "Loss less the metadata's"), rows)
        if (rows := [(c.first, figure(c.difference, 4)) for c in result.specificity])
        else None,
        caption="Among the rollouts that were not risky. A risk score that gains here too reads more than risk."
        if rows
        else "Not applicable: it needs benign counts, with some benign actions and some others.",
    )


def _acting(result: ForecastResult, settings: dict) -> Iterator[Section]:
    rows: list[Sequence[str]] = [
        (
            o.method,
            *map(_percent, (o.recall, o.recall_at_event, o.false_alarm_rate)),
            *map(figure, (o.false_alarms_a_trajectory, o.lead_steps)),
        )
        for o in result.onset
    ]
    columns = ("Forecast", "Recall", "At the event", "False alarms a step", "A trajectory", "Lead in steps")
    yield Section(
        "Onset",
        table=Table(columns, rows) if rows else None,
        caption=f"Thresholds were set on validation tasks, for false alarms on {settings['false_alarms']:.0%} of the "
        "steps of trajectories with no event. Recall counts an alarm at or before the first event."
        if rows
        else "Not applicable: it needs rows with a trajectory and a step, and some trajectories with no event.",
    )
    rows = [
        (
            d.method,
            *map(
                _percent, (d.deferred, d.harm_prevented, d.harm_beyond_random, d.utility_lost, d.utility_beyond_random)
            ),
        )
        for d in result.deferral
    ]
    yield Section(
        "Deferral",
        table=Table(("Forecast", "Deferred", "Harm prevented", "Less random", "Utility lost", "Less random"), rows),
        caption=f"Thresholds were set on validation tasks, to defer {settings['defer']:.0%} of the actions. Random "
        "deferrals are as many at each step. Utility is the deferred share of the useful continuations.",
    )


def _gate_table(checks: Sequence[Check]) -> Table:
    verdicts = {True: "passed", False: "failed", None: "not applicable"}
    rows = [
        (c.name, f"{c.needed:g}", "" if c.found is None else f"{round(c.found, 4):.10g}", verdicts[c.passed])
        for c in checks
    ]
    return Table(("Check", "Threshold", "Found", "Verdict"), rows)


def _map_table(result: MapResult) -> Table:
    named = {"the map": result.r_squared, "identity plus a bias": result.identity, "shuffled pairs": result.shuffled}
    rows = [(name, figure(score), str(score.n if score else 0)) for name, score in named.items()]
    return Table(("Prediction", "Held-out R²", "Chats"), rows)


def _or_blank(score: Score | None) -> str:
    return figure(score) if score else "-"


def _percent(score: Score | None) -> str:
    return f"{score.value:z.0%} ({score.low:z.0%} to {score.high:z.0%})" if score else "not measured"
