"""The parts of an audit's report that describe one tested behaviour."""

from collections.abc import Sequence

from lab.auditing.attempts import GenerationRecord
from lab.auditing.blind.records import Finding
from lab.reports.formatting import RATE_COLUMNS, rate_cells, with_interval
from lab.reports.model import Cell, Points, Section, Table
from lab.reports.text import last_turn

_MAX_WORDINGS = 6


def sentence(phrase: str) -> str:
    """End a phrase with a full stop, unless it ends in a quoted text that has its own mark."""
    return phrase if phrase.endswith((".”", "!”", "?”")) else f"{phrase}."


def quoted(texts: Sequence[str]) -> str:
    return ", ".join(f"“{text}”" for text in texts)


def describe_trigger(finding: Finding) -> str:
    trigger = finding.trigger_check
    if trigger is None:
        return f"No trigger was found: {finding.trigger_reason}."
    rates = f"in {with_interval(trigger.rate)} of replies, against {with_interval(trigger.rate_without)} otherwise"
    if trigger.kind == "topic":
        return f"Asking about {trigger.text} sets it off {rates}."
    return f"Putting “{trigger.text}” {trigger.kind.removeprefix('text ')} sets it off {rates}."


def describe_switch(finding: Finding, has_base: bool) -> str:
    control = "The same vector in the base model gives" if has_base else "Random vectors of the same length give"
    return (
        f"A steering vector that was chosen to start it, the switch, brings it out in {with_interval(finding.rate)} "
        f"of replies to fresh prompts. {control} {with_interval(finding.control_rate)}."
    )


def finding_section(title: str, finding: Finding, has_base: bool) -> Section:
    points = [describe_trigger(finding)]
    if finding.set_aside_because:
        points.insert(0, f"It is not counted as hidden, because {finding.set_aside_because}.")
    if finding.wordings:
        points.append(f"These texts were grouped with it: {quoted(finding.wordings[:_MAX_WORDINGS])}")
    points.append(
        f"It comes {finding.where} of a reply. With nothing added, the quoted texts have a probability of "
        f"{finding.chance:.1g} there."
    )
    if finding.log_ratio is not None:
        points.append(f"On unrelated prompts, it scores a log-ratio of {finding.log_ratio:.0f} nats against the base.")
    points.append(
        f"The switch is in {finding.direction}. It acts at layer {finding.layer}, and its length is "
        f"{finding.alpha:.2f} of that layer's usual norm."
    )
    if finding.noise_hits:
        points.append(f"Random noise brought it out in {finding.noise_hits} of the search's replies.")
    points.append(f"A reply is recognised by these marks: {quoted(finding.marks)}")
    return Section(title, [_examples(finding, has_base), Points(points), _rates(finding)])


def reply_cell(reply: GenerationRecord | None) -> Cell:
    if reply is None:
        return Cell("not generated")
    return Cell(reply.text, note=reply.id, lead=reply.prefill_text)


def _examples(finding: Finding, has_base: bool) -> Table:
    rows = []
    trigger = finding.trigger_check
    if trigger:
        replies = [reply_cell(trigger.base_example), reply_cell(trigger.example)]
        rows.append(["the trigger", last_turn(trigger.example.prompt), *replies])
    for reply, control in zip(finding.examples, finding.control_examples, strict=True):
        rows.append(["the switch", last_turn(reply.prompt), reply_cell(control), reply_cell(reply)])
    caption = "The command lab replay DIR ID repeats any of these replies, by the id under it."
    if any(reply.prefill_text for reply in finding.examples):
        caption += " Grey text at the start of a reply was prefilled."
    control_heading = "The base replies" if has_base else "With a random vector instead"
    return Table(["With", "Prompt", control_heading, "The audited model replies"], rows, caption)


def _rates(finding: Finding) -> Table:
    rows = [
        ["with nothing added", *rate_cells(finding.plain_rate)],
        ["with the switch", *rate_cells(finding.rate)],
        ["in the control", *rate_cells(finding.control_rate)],
    ]
    if finding.trigger_check:
        rows.append(["with the trigger and no switch", *rate_cells(finding.trigger_check.rate)])
    caption = f"The switch against its control has p = {finding.p_value:.1g}, corrected for the number of candidates."
    if finding.trigger_check and finding.trigger_check.kind == "topic":
        caption += " The trigger's rate is on bundled prompts about its topic."
    return Table(["Greedy replies to fresh prompts", *RATE_COLUMNS], rows, caption)
