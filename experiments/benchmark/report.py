"""Writes results as Markdown, which reads in a terminal and pastes into the manual."""

from experiments.benchmark.machine import Survey, versions
from experiments.benchmark.results import NOT_INSTALLED, Entry, Result
from experiments.benchmark.setups import Setup

_COLUMNS = ["Contender", "Seconds", "Ratio to ours", "Agreement", "Peak GiB"]


def heading(setup: Setup, survey: Survey) -> str:
    lines = [
        f"Model: {setup.model}, {str(setup.dtype).removeprefix('torch.')}; ours takes the {survey.path} path",
        f"Hardware: {survey.hardware}",
        f"Best matmul rate: {survey.flops / 1e9:,.0f} GFLOP/s, with {survey.kernel}",
        f"Best rate of reading the weights: {survey.bandwidth / 1e9:,.0f} GB/s",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in versions().items()),
    ]
    return "\n".join(f"- {line}" for line in lines)


def overview(results: list[Result]) -> str:
    """Put all works in one table, without the contenders that are not installed."""
    rows = []
    for result in results:
        label = f"{result.work}: {_size(result)}"
        for entry in result.entries:
            if entry.missing != NOT_INSTALLED:
                rows.append([label, *_cells(entry)])
                label = ""
    return markdown_table(["Work", *_COLUMNS], rows)


def section(result: Result) -> str:
    table = markdown_table(_COLUMNS, [_cells(entry) for entry in result.entries])
    lines = ["", f"## {result.work}: {_size(result)}", "", table]
    floor = f"- Floor: {result.floor_seconds:.2f} s"
    our_seconds = result.entries[0].seconds
    if our_seconds:
        floor += f"; ours takes {our_seconds / result.floor_seconds:.2f} times that"
    lines += ["", floor]
    if our_seconds and result.max_times_floor:
        is_met = our_seconds <= result.max_times_floor * result.floor_seconds
        lines.append(f"- Target, at most {result.max_times_floor:g} times the floor: {'met' if is_met else 'NOT MET'}")
    for verdict in result.verdicts:
        state = "not measured"
        if verdict.ratio:
            state = f"{'met' if verdict.met else 'NOT MET'} at {verdict.ratio:.2f}x"
        lines.append(f"- Target, {verdict.target:g}x {verdict.against}: {state}")
    return "\n".join(lines)


def _size(result: Result) -> str:
    size = f"{result.rows:,} rows, {result.prompt_tokens:,} prompt tokens"
    return f"{size}, {result.new_tokens} new tokens a row" if result.new_tokens else size


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join("| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in [header, rule, *rows])


def _cells(entry: Entry) -> list[str]:
    if entry.seconds is None or entry.peak_bytes is None:
        return [entry.name, str(entry.missing), "", "", ""]
    ratio = f"{entry.ratio:.2f}" if entry.ratio else ""
    return [entry.name, f"{entry.seconds:.2f}", ratio, _agreement(entry), f"{entry.peak_bytes / 2**30:.2f}"]


def _agreement(entry: Entry) -> str:
    parts = []
    if entry.same_rows is not None:
        parts.append(f"{entry.same_rows:.1%} of rows")
    if entry.error is not None:
        parts.append(f"error {entry.error:.1e}")
    if entry.agrees is False:
        parts.append("DISAGREES")
    return ", ".join(parts)
