"""A finished run in the terminal."""

from pathlib import Path

from lab.reports.building import build_report
from lab.reports.console import print_table, say
from lab.runs.folder import RunFolder


def show(folder: str | Path) -> None:
    """Print the finding, the main table and the details of a run's report."""
    report = build_report(RunFolder(folder))
    say(report.finding, style="bold")
    if report.table and report.table.rows:
        print_table(report.table)
    for sentence in report.details:
        say(sentence)
