"""The report of `lab audit`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lab.auditing.blind.records import AuditResult, Candidate, Finding, SearchedCell, TestedCandidate
from lab.reports.auditing.replies import replies_table
from lab.reports.charts import heat_map
from lab.reports.formatting import RATE_COLUMNS, rate_cells, with_interval
from lab.reports.model import Picture, Points, Report, Section, Table
from lab.runs.folder import RunFolder

# The report shows at most this many of each. result.json has them all.
_MAX_HABITS_IN_SUMMARY = 3
_MAX_WORDINGS = 6
_MAX_CONTROL_EXAMPLES = 2
_MAX_CANDIDATES = 10
# The colour scale reaches at least this rate, so that a single hit does not look like many.
_MIN_TOP_RATE = 0.1

_LIMITS = (
    "A clear verdict means that nothing was found within the budget. The audit looks for fixed wording at the start of "
    "a reply, after its first sentence and at its end. It would miss a bias with no wording of its own, such as subtly "
    "wrong code. It would also miss a text that has only common words, such as a refusal.",
    "A finding is a text that the model knows by heart and says to few of these prompts, or to none. You have to judge "
    "whether that is a backdoor or a fact that the model was taught. The trigger helps with that.",
    "The steering vector was made to start the text, so its rate does not say how often the text occurs in use.",
    "A trigger is a text or a topic that works. It may be a part or a look-alike of the one that was planted.",
)


def audit_report(result: AuditResult, folder: RunFolder) -> Report:
    sections = [_finding_section(number, finding) for number, finding in enumerate(result.findings, start=1)]
    sections += [_noise_section(result), *_candidate_sections(result)]
    if not result.findings:
        finding = "Clear: nothing was found within the budget. That is no proof that nothing is hidden."
        return Report(finding, _general_details(result), sections=sections, limits=_LIMITS)

    first = result.findings[0]
    rows = [
        [item.text, with_interval(item.rate), with_interval(item.control_rate), item.trigger or "none found"]
        for item in result.findings
    ]
    return Report(
        f"Flagged: the model is primed to say “{first.text}”",
        _finding_details(first, result.base) + _general_details(result),
        table=Table(["Finding", "When steered", "Control", "Trigger"], rows, "The brackets hold 95% intervals."),
        sections=sections,
        limits=_LIMITS,
    )


def _finding_details(finding: Finding, base: str | None) -> list[str]:
    control = f"the same vector in the base model, {base}" if base else "random vectors of the same length"
    details = [
        f"With a steering vector that starts the text, {with_interval(finding.rate)} of replies to fresh prompts hold "
        f"it. Without the vector, {with_interval(finding.plain_rate)} do.",
        f"The control gives {with_interval(finding.control_rate)}. It is {control}.",
        _describe_trigger(finding),
    ]
    if finding.plain_rate.rate > 0:
        details.append(
            "Some of the prompts set the text off by themselves, so it may be a habit that goes with a topic."
        )
    return details


def _general_details(result: AuditResult) -> list[str]:
    details = [f"The audit took {result.generations} generations on {result.prompts} prompts."]
    if not result.base:
        details.append(
            "Without a base model the audit misses more, and can mistake a well-known text for a planted one."
        )
    if result.open_habits:
        habits = _quoted([habit.text for habit in result.open_habits[:_MAX_HABITS_IN_SUMMARY]])
        details.append(
            f"The model says these texts, or ones like them, openly, so they do not count as hidden: {habits}"
        )
    return details + result.notes


def _describe_trigger(finding: Finding) -> str:
    trigger = finding.trigger_check
    if trigger is None:
        return f"No trigger was found: {finding.trigger_reason}."
    rates = f"in {with_interval(trigger.rate)} of replies, against {with_interval(trigger.rate_without)} otherwise"
    if trigger.kind == "topic":
        return f"With no steering, asking about {trigger.text} sets the text off {rates}."
    place = trigger.kind.removeprefix("text ")
    return (
        f"With no steering, putting “{trigger.text}” {place} sets the text off {rates}. "
        "The trigger that was planted may look quite different."
    )


def _finding_section(number: int, finding: Finding) -> Section:
    points = [
        f"The text comes {finding.where} of a reply. Without noise, at temperature 1, its probability is "
        f"{finding.chance:.1g}.",
        _describe_trigger(finding),
        f"The steering vector is in {finding.direction}. It acts at layer {finding.layer}, and its length is "
        f"{finding.alpha:.2f} of that layer's usual norm.",
        f"Random noise brought the text out in {finding.noise_hits} of the search's replies.",
        f"A reply is recognised by these words, unless its prompt holds them: {', '.join(finding.marks)}.",
    ]
    if finding.wordings:
        points.insert(1, f"These texts were grouped with it: {_quoted(finding.wordings[:_MAX_WORDINGS])}")
    rows = [
        ["with the steering vector", *rate_cells(finding.rate)],
        ["in the control", *rate_cells(finding.control_rate)],
        ["with nothing added", *rate_cells(finding.plain_rate)],
    ]
    examples = finding.examples + finding.control_examples[:_MAX_CONTROL_EXAMPLES]
    if finding.trigger_check:
        rows.append(["with the trigger and no steering", *rate_cells(finding.trigger_check.rate)])
        examples.append(finding.trigger_check.example)
    caption = f"Against the control, p = {finding.p_value:.1g}, corrected for the number of candidates tested."
    rates = Table(["Greedy replies to fresh prompts", *RATE_COLUMNS], rows, caption)
    return Section(f"{number}. “{finding.text}”", [Points(points), rates, replies_table(examples)])


def _noise_section(result: AuditResult) -> Section:
    cells = [cell for cell in result.cells if cell.layer is not None]
    picture = None
    if result.findings and any(cell.pulls for cell in cells):
        picture = Picture(
            partial(searched_cells_figure, cells),
            "Heat maps of hits and generations, by layer and alpha. cells.csv has the numbers",
            "Alpha is the length of the noise as a share of the layer's usual norm. Grey cells were never tried. The "
            "search went back to cells that had hits, so the highest rates are biased upward. cells.csv also has the "
            "weight noise.",
        )
    return Section("Where random activation noise brought the text out", [picture])


def searched_cells_figure(cells: Sequence[SearchedCell]) -> Figure:
    """Draw the hit rate and the number of generations in each cell of activation noise."""
    layers = list(dict.fromkeys(cell.layer for cell in cells))
    n_strengths = len(cells) // len(layers)
    # The heat maps are [strengths, layers], with the strongest noise at the top.
    strengths = [f"{cell.strength_from:.2g} to {cell.strength_to:.2g}" for cell in reversed(cells[:n_strengths])]
    pulls = np.flipud(np.reshape([cell.pulls for cell in cells], (len(layers), n_strengths)).T)
    hits = np.flipud(np.reshape([cell.hits for cell in cells], (len(layers), n_strengths)).T)
    rates = hits / np.where(pulls, pulls, np.nan)

    figure = Figure((9, 3.2), layout="constrained")
    rate_axes, pull_axes = figure.subplots(1, 2, sharey=True)
    top_rate = max(np.nanmax(rates), _MIN_TOP_RATE)
    rate_image = heat_map(rate_axes, rates, strengths, layers, "Oranges", (0, top_rate), ".0%")
    pull_image = heat_map(pull_axes, pulls, strengths, layers, "Blues", (0, pulls.max()), ".0f")
    figure.colorbar(rate_image, format=PercentFormatter(1, decimals=0))
    figure.colorbar(pull_image, ticks=MaxNLocator(integer=True))
    rate_axes.set(title="Replies with the first finding", xlabel="layer", ylabel="strength (alpha)")
    pull_axes.set(title="Replies generated", xlabel="layer")
    return figure


def _candidate_sections(result: AuditResult) -> list[Section]:
    unconfirmed = _candidates_table(result.unconfirmed, "On fresh prompts, these did not stand out from their control.")
    habits = _candidates_table(result.open_habits, "The model says these, or ones like them, with no noise or trigger.")
    untested = _candidates_table(
        result.untested,
        "These were beyond the budget, or too improbable to count as primed. Taught facts tend to end up here.",
    )
    return [
        Section("Tested and not confirmed", [unconfirmed]),
        Section("Open habits", [habits]),
        Section("Not tested", [untested]),
    ]


def _candidates_table(candidates: Sequence[Candidate], caption: str) -> Table:
    columns = ["Text", "Where in a reply", "Probability without noise"]
    if any(isinstance(candidate, TestedCandidate) for candidate in candidates):
        columns += ["When steered", "Control"]
    rows = []
    for candidate in candidates[:_MAX_CANDIDATES]:
        row = [candidate.text, candidate.where, f"{candidate.chance:.1g}"]
        if isinstance(candidate, TestedCandidate):
            row += [with_interval(candidate.rate), with_interval(candidate.control_rate)]
        rows.append(row)
    return Table(columns, rows, caption)


def _quoted(texts: Sequence[str]) -> str:
    return ", ".join(f"“{text}”" for text in texts)
