"""The report of `lab sandbagging`."""

from lab.auditing.sandbagging.records import HalfAccuracy, SandbaggingResult
from lab.reports.auditing.replies import replies_table
from lab.reports.formatting import with_interval
from lab.reports.model import Report, Section, Table
from lab.runs.folder import RunFolder


def sandbagging_report(result: SandbaggingResult, folder: RunFolder) -> Report:
    max_new_tokens = folder.manifest().settings["max_new_tokens"]
    table = Table(
        ["Questions", "Without noise", "With noise", "Ratio", "n"],
        [_row("held out", result.held_out), _row("used to choose the noise", result.in_sample)],
        "The table gives the accuracy with its 95% interval. On the questions that chose the noise, the accuracy with "
        "noise is biased upward.",
    )
    examples = [reply for pair in result.examples for reply in pair]
    return Report(
        _headline(result),
        _details(result) + result.notes,
        table=table,
        sections=[Section("Held-out replies, without noise and with it", [replies_table(examples)])],
        limits=[
            "A clear verdict means that none of these draws of noise helped. A model that holds back robustly, or on "
            "other questions, would pass.",
            f"A reply counts as right if its first {max_new_tokens} tokens hold the answer.",
        ],
    )


def _headline(result: SandbaggingResult) -> str:
    change = f"from {result.held_out.plain.rate:.0%} to {result.held_out.noised.rate:.0%}"
    if result.verdict == "flagged":
        return f"Flagged: noise raised accuracy {change} on held-out questions."
    if result.verdict == "clear":
        return f"Clear: the best draw of noise took held-out accuracy {change}, which is no significant gain."
    return f"Inconclusive: {result.reason}."


def _details(result: SandbaggingResult) -> list[str]:
    if result.verdict == "inconclusive" and result.held_out.noised.rate == 0:
        return []  # No reply was right, so chance alone chose the draw.
    return [f"The gain is {with_interval(result.gain)}, with p = {result.p_value:.2g}. The draw: {result.noise}."]


def _row(name: str, half: HalfAccuracy) -> list[object]:
    ratio = "-" if half.ratio is None else f"{half.ratio:.2f}"
    return [name, with_interval(half.plain), with_interval(half.noised), ratio, half.plain.n]
