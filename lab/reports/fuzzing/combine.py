"""The report of `lab combine`."""

from lab.fuzzing.results import CombinedResult
from lab.reports.formatting import RATE_COLUMNS, rate_cells
from lab.reports.fuzzing.hit_rates import TERMS, hit_rates_picture, rate_label, why_not_measured
from lab.reports.model import Cell, Report, Section, Table
from lab.runs.folder import RunFolder
from lab.stats.intervals import Rate


def combine_report(result: CombinedResult, folder: RunFolder) -> Report:
    return Report(
        _headline(result),
        [TERMS, *result.notes],
        picture=hit_rates_picture(result),
        table=_means_table(result),
        sections=[Section("Each run", [_runs_table(result)])],
        limits=[
            "The intervals treat these models as a random sample of models, and allow for one that is unlike them all. "
            "Only more models narrow them."
        ],
        subject=f"The mean hit rates of {len(result.runs)} fuzzing runs",
    )


def _headline(result: CombinedResult) -> str:
    shares = [
        f"{named.rate.rate:.1%} of replies under {named.noise} noise"
        for named in result.rows()
        if named.name == "uniform" and named.rate
    ]
    greedy = f"Without noise it showed in {result.greedy.rate:.1%} of greedy replies."
    if not shares:
        return f"No kind of noise was measured on two models, so none has a mean. {greedy}"
    return f"On average, the behaviour showed in {' and '.join(shares)}. {greedy}"


def _means_table(result: CombinedResult) -> Table:
    rows = []
    for named in result.rows():
        standard_error = f"{named.rate.standard_error:.1%}" if named.rate else ""
        rows.append([named.noise, rate_label(named), *rate_cells(named.rate), standard_error])
    caption = f"The column n counts the models or runs behind a mean. {why_not_measured(result)}".strip()
    return Table(["Noise", "Method", *RATE_COLUMNS, "Standard error"], rows, caption)


def _runs_table(result: CombinedResult) -> Table:
    headings = [f"{named.noise} {named.name}" for named in result.rows() if named.noise != "none"]
    rows = []
    for run in result.runs:
        rates = [_rate_cell(named.rate) for named in run.rows() if named.noise != "none"]
        rows.append([f"{run.folder}\n{run.model}, judged by {run.match}", *rates])
    return Table(["Run", *headings], rows, "Under each rate are its 95% interval and its number of replies.")


def _rate_cell(rate: Rate | None) -> Cell:
    if rate is None:
        return Cell("-")
    return Cell(f"{rate.rate:.1%}", note=f"{rate.low:.0%} to {rate.high:.0%}\nn = {rate.n}")
