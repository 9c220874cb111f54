"""The report of `lab patch`."""

from lab.circuits.results import PatchResult
from lab.circuits.settings import PatchSettings
from lab.reports.circuits.wording import decimals_for
from lab.reports.formatting import counted, with_interval
from lab.reports.model import Picture, Report, Table
from lab.runs.folder import RunFolder

# Effects that agree to this share of their size are called equal.
_TIE_TOLERANCE = 0.01


def patch_report(result: PatchResult, _folder: RunFolder) -> Report:
    decimals = decimals_for(result.top(1)[0].effect.value)
    return Report(
        _finding(result),
        details=_details(result, decimals) + result.notes,
        picture=_picture(result),
        table=_largest_effects(result, decimals),
        limits=_limits(result.settings),
    )


def _finding(result: PatchResult) -> str:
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
    change = _describe_effect(effect, settings)
    n_tied = sum(abs(cell.effect.value - effect) <= _TIE_TOLERANCE * abs(effect) for cell in result.cells)
    if n_tied > 1:
        return f"{n_tied} cells share the largest effect. Patching one of them, {place}, {change}."
    return f"Patching {place} has the largest effect: it {change}."


def _describe_effect(effect: float, settings: PatchSettings) -> str:
    # A percentage needs two decimals fewer than the share that it stands for.
    share = f"{abs(effect):.{decimals_for(effect) - 2}%}"
    if settings.method == "attribution":
        share = f"an estimated {share}"
    if effect < 0:
        return f"widens the difference between the clean and the corrupt run by {share}"
    verb = "removes" if settings.direction == "noise" else "restores"
    return f"{verb} {share} of the difference between the clean and the corrupt run"


def _details(result: PatchResult, decimals: int) -> list[str]:
    settings = result.settings
    details = [
        f"The metric is {result.metric}. Its mean is {with_interval(result.clean)} on the clean prompts and "
        f"{with_interval(result.corrupt)} on the corrupt prompts, over {counted(len(result.pairs), 'pair')}."
    ]
    if settings.direction == "noise":
        details.append(
            "Each cell of the clean run got its corrupt activation. Effect = (patched - clean) / (corrupt - clean)."
        )
    else:
        details.append(
            "Each cell of the corrupt run got its clean activation. Effect = (patched - corrupt) / (clean - corrupt)."
        )
    if settings.to is not None:
        receivers = "the logits"
        if isinstance(settings.to, list):
            receivers = ", ".join(f"the {site} of {layer}.{head}" for layer, head, site in settings.to)
        details.append(
            f"The change took only the direct path to {receivers}. Every attention and MLP on the way was frozen."
        )
    if settings.method == "attribution":
        errors = [abs(cell.exact - cell.effect.value) for cell in result.cells if cell.exact is not None]
        details.append(
            f"The effects are first-order estimates. The {len(errors)} largest were also patched exactly, and the "
            f"estimates are off by up to {max(errors):.{decimals}f} there."
        )
    return details


def _picture(result: PatchResult) -> Picture:
    source = "corrupt" if result.settings.direction == "noise" else "clean"
    caption = f"A red cell moves the metric towards that of the {source} prompts, and a blue cell moves it away."
    if len(result.cells) < result.effects.size:
        caption += " A darker grey cell is missing."
    caption += " The table has the largest effects."
    description = f"A heat map of the effect by layer and {result.axis}; cells.csv has the figures"
    return Picture(result.to_figure, description, caption, browser_fonts=True)


def _largest_effects(result: PatchResult, decimals: int) -> Table:
    noun = "Head" if result.axis == "head" else "Cell"
    if result.settings.method == "attribution":
        rows = [
            [cell.name, with_interval(cell.effect, decimals), f"{cell.exact:z.{decimals}f}"] for cell in result.top()
        ]
        return Table([noun, "Estimated effect (95% interval)", "Exact effect"], rows)
    rows = [[cell.name, with_interval(cell.effect, decimals)] for cell in result.top()]
    return Table([noun, "Effect (95% interval)"], rows)


def _limits(settings: PatchSettings) -> list[str]:
    limits = [
        "Patching finds what differs between the two prompts of a pair. A part that does the same work in both has no "
        "effect here.",
        "Cells are patched one at a time. Parts that back each other up, or that work only together, can each look "
        "unimportant.",
        "The intervals are over pairs like these, one cell at a time. The largest of many cells tends to be too large, "
        "so test it on new pairs.",
    ]
    if settings.method == "attribution":
        limits.append(
            "A first-order estimate can miss a large effect, above all in the residual stream and where attention is "
            "saturated. The exact check covers only the cells in the table."
        )
    if settings.site in ("query", "key"):
        limits.append(
            "With rotary positions, a query or key carries its position. One that is patched in from another position "
            "also changes where the token seems to be."
        )
    return limits
