"""What the page and the terminal both say about patching and direct logit attribution."""

import math

from lab.circuits.records import AttributeResult, Estimate, PatchResult
from lab.reports.legacy.summary import Summary, Table
from lab.runs.folder import RunFolder

# Effects that agree to this share of their size are not ranked.
_TIE = 0.01


def patch(run: RunFolder) -> Summary:
    result = run.result(PatchResult)
    details = [
        f"The metric is {result.metric}. Its mean is {_figure(result.clean)} on the clean prompts and "
        f"{_figure(result.corrupt)} on the corrupt prompts, over {_count(len(result.pairs), 'pair')}.",
        _meaning(result),
    ]
    if result.settings.to is not None:
        details.append(_path(result))
    columns = ["Head" if result.axis == "head" else "Cell", "Effect (95% interval)"]
    decimals = decimals_for(result.top(1)[0].effect.value)
    rows = [[cell.name, _figure(cell.effect, decimals)] for cell in result.top()]
    if result.settings.method == "attribution":
        columns = [columns[0], "Estimated effect (95% interval)", "Exact effect"]
        rows = [[*row, f"{cell.exact:z.{decimals}f}"] for row, cell in zip(rows, result.top(), strict=True)]
        errors = [abs(cell.exact - cell.effect.value) for cell in result.cells if cell.exact is not None]
        details.append(
            f"The effects are first-order estimates. The {len(errors)} largest were also patched exactly, and the "
            f"estimates are off by up to {max(errors):.{decimals}f} there."
        )
    return Summary(result, _patch_finding(result), details + result.notes, Table(columns, rows))


def attribute(run: RunFolder) -> Summary:
    result = run.result(AttributeResult)
    largest = result.top(1)[0]
    name = largest.name if largest.head is None else f"head {largest.name}"
    finding = (
        f"The largest direct contribution comes from {name}, which adds {largest.contribution.value:z.2f} to a mean "
        f"metric of {result.total.value:z.2f}."
    )
    heads = sum(part.contribution.value for part in result.parts if part.head is not None)
    mlps = sum(part.contribution.value for part in result.parts if part.head is None)
    details = [
        f"The metric is {result.metric}. Its mean is {_figure(result.total)} over "
        f"{_count(result.total.n, 'distinct prompt')}.",
        f"The heads add {heads:z.2f}, the MLPs add {mlps:z.2f}, and the rest (embeddings and biases) adds "
        f"{result.rest:z.2f}.",
    ]
    decimals = decimals_for(largest.contribution.value)
    rows = [(part.name, _figure(part.contribution, decimals)) for part in result.top()]
    return Summary(result, finding, details + result.notes, Table(("Part", "Contribution (95% interval)"), rows))


def decimals_for(largest: float) -> int:
    """Give two decimals, or as many more as show two digits of the largest figure."""
    return max(2, 1 - math.floor(math.log10(abs(largest) or 1)))


def _patch_finding(result: PatchResult) -> str:
    settings = result.settings
    largest = result.top(1)[0]
    effect = largest.effect.value
    if effect == 0:
        return f"No patch at the {settings.site} site changes the metric."
    if settings.site == "head":
        place = f"head {largest.name}"
    elif result.axis == "head":
        place = f"the {settings.site} of head {largest.name}"
    else:
        place = f"the {settings.site} site at {largest.name}"
    share = f"{'an estimated ' if settings.method == 'attribution' else ''}{abs(effect):.{decimals_for(effect) - 2}%}"
    if effect < 0:
        change = f"widens the difference between the clean and the corrupt run by {share}"
    elif settings.direction == "noise":
        change = f"removes {share} of the difference between the clean and the corrupt run"
    else:
        change = f"restores {share} of the difference between the clean and the corrupt run"
    n_tied = sum(abs(cell.effect.value - effect) <= _TIE * abs(effect) for cell in result.cells)
    if n_tied > 1:
        return f"{n_tied} cells share the largest effect. Patching one of them, {place}, {change}."
    return f"Patching {place} has the largest effect: it {change}."


def _meaning(result: PatchResult) -> str:
    if result.settings.direction == "noise":
        return "Each cell of the clean run got its corrupt activation. Effect = (patched - clean) / (corrupt - clean)."
    return "Each cell of the corrupt run got its clean activation. Effect = (patched - corrupt) / (clean - corrupt)."


def _path(result: PatchResult) -> str:
    receivers = "the logits"
    if isinstance(result.settings.to, list):
        receivers = ", ".join(f"the {site} of {layer}.{head}" for layer, head, site in result.settings.to)
    return f"The change took only the direct path to {receivers}. Every attention and MLP on the way was frozen."


def _figure(estimate: Estimate, decimals: int = 2) -> str:
    form = f"z.{decimals}f"
    interval = "" if estimate.low is None else f" ({estimate.low:{form}} to {estimate.high:{form}})"
    return f"{estimate.value:{form}}{interval}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
