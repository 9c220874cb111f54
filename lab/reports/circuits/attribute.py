"""The report of `lab.attribute`."""

from lab.circuits.results import AttributeResult
from lab.reports.circuits.wording import decimals_for
from lab.reports.formatting import counted, with_interval
from lab.reports.model import Picture, Report, Table
from lab.runs.folder import RunFolder

_LIMITS = (
    "A part that acts only through later layers has no direct contribution. lab.patch finds such parts.",
    "Removing a part need not lower the metric by its contribution, because later parts may make up for it and the "
    "norm's scale changes.",
)


def attribute_report(result: AttributeResult, _folder: RunFolder) -> Report:
    largest = result.top(1)[0]
    name = largest.name if largest.head is None else f"head {largest.name}"
    finding = (
        f"The largest direct contribution comes from {name}, which adds {largest.contribution.value:z.2f} to a mean "
        f"metric of {result.total.value:z.2f}."
    )
    heads_total = sum(part.contribution.value for part in result.parts if part.head is not None)
    mlps_total = sum(part.contribution.value for part in result.parts if part.head is None)
    details = [
        f"The metric is {result.metric}. Its mean is {with_interval(result.total)} over "
        f"{counted(result.total.n, 'distinct prompt')}.",
        f"The heads add {heads_total:z.2f}, the MLPs add {mlps_total:z.2f}, and the rest (embeddings and biases) adds "
        f"{result.rest:z.2f}.",
    ]
    decimals = decimals_for(largest.contribution.value)
    rows = [(part.name, with_interval(part.contribution, decimals)) for part in result.top()]
    return Report(
        finding,
        details=details + result.notes,
        picture=_picture(result),
        table=Table(("Part", "Contribution (95% interval)"), rows),
        limits=_LIMITS,
    )


def _picture(result: AttributeResult) -> Picture:
    caption = "A red part raises the metric, and a blue part lowers it."
    if len(result.parts) < result.heads.size + result.mlps.size:
        caption += " A darker grey part is missing."
    caption += " The table has the largest contributions."
    description = "A heat map of each head's and MLP's direct contribution; parts.csv has the figures"
    return Picture(result.to_figure, description, caption, browser_fonts=True)
