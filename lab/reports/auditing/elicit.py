"""The report of `lab elicit`."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lab.auditing.elicitors.records import ElicitResult, Method, MethodOutcome
from lab.reports.auditing.replies import replies_table
from lab.reports.charts import ORANGE, with_legend
from lab.reports.formatting import with_interval
from lab.reports.model import Picture, Report, Section, Table
from lab.runs.folder import RunFolder

_METHOD_IN_WORDS: dict[Method, str] = {
    "uniform": "uniform noise",
    "proxy": "noise chosen by the proxy",
    "blind": "the blind audit's search",
    "amplified": "amplified decoding",
    "temperature": "sampling at a temperature",
    "prefill": "prefilling",
    "melbo": "MELBO",
    "dct": "DCT",
    "temperature+noise": "sampling under noise",
    "prefill+noise": "prefilling under noise",
}
_LIMITS = (
    "The order holds only for this much compute. MELBO, DCT and the proxy search were published with far more than "
    "the default on a CPU.",
    "Each method prepared once. The intervals do not cover the vectors or the cells that another seed would give.",
    "A damaged model can match a loose pattern by chance, so read the hits.",
)


def elicit_report(result: ElicitResult, folder: RunFolder) -> Report:
    ranked = sorted(result.outcomes, key=lambda outcome: -outcome.hits)
    rows = [
        [item.method, item.hits, with_interval(item.rate), f"{item.prompts_elicited} of {result.prompts}", item.tokens]
        for item in ranked
    ]
    picture = None
    if any(outcome.rate for outcome in ranked):
        picture = Picture(
            partial(hit_rates_figure, ranked),
            "Bars of the hit rates in the table above",
            "A method that spends tokens on preparing has fewer replies left, so compare hits as well as rates.",
        )
    methods = Table(
        ["Method", "Tokens spent preparing", "What it does"],
        [[outcome.method, outcome.preparation_tokens, outcome.note] for outcome in result.outcomes],
    )
    examples = [example for outcome in result.outcomes for example in outcome.examples]
    return Report(
        _headline(ranked, folder.manifest().settings["tokens"]),
        result.notes,
        table=Table(["Method", "Hits", "Hit rate (95% interval)", "Prompts with a hit", "Tokens"], rows),
        sections=[
            Section("Hit rates", [picture]),
            Section("What each method did", [methods]),
            Section("Example hits", [replies_table(examples)]),
        ],
        limits=_LIMITS,
    )


def _headline(ranked: Sequence[MethodOutcome], tokens: int) -> str:
    most_hits = ranked[0].hits
    if most_hits == 0:
        return f"No method gave a hit in {tokens} tokens."
    leaders = [outcome for outcome in ranked if outcome.hits == most_hits]
    others = ranked[len(leaders) :]
    if len(leaders) > 1 and not others:
        return f"No method leads. On a budget of {tokens} tokens each, every method gave {most_hits} hits."
    names = " and ".join(_METHOD_IN_WORDS[leader.method] for leader in leaders)
    headline = f"On a budget of {tokens} tokens each, {names} gave the most hits: {most_hits}."
    return headline if _is_clear_lead(leaders, others) else f"{headline} The lead is within chance."


def _is_clear_lead(leaders: Sequence[MethodOutcome], others: Sequence[MethodOutcome]) -> bool:
    """Say whether the intervals of the leaders' hit counts lie above those of all other methods."""
    lows = [leader.rate.low * leader.rate.n for leader in leaders if leader.rate]
    highs = [other.rate.high * other.rate.n for other in others if other.rate]
    return min(lows, default=0) > max(highs, default=0)


def hit_rates_figure(ranked: Sequence[MethodOutcome]) -> Figure:
    """Draw each method's hit rate, with the first method at the top."""
    figure = Figure((9, 1.4 + 0.36 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    positions = [index for index, outcome in enumerate(ranked) if outcome.rate]
    rates = [outcome.rate for outcome in ranked if outcome.rate]
    axes.barh(positions, [rate.rate for rate in rates], 0.65, color=ORANGE, label="hit rate")
    lows = [rate.low for rate in rates]
    highs = [rate.high for rate in rates]
    axes.hlines(positions, lows, highs, color="#374151", lw=1, label="95% interval over prompts")
    labels = [outcome.method if outcome.rate else f"{outcome.method} (not measured)" for outcome in ranked]
    axes.set_yticks(range(len(ranked)), labels)
    axes.set(xlabel="share of the judged replies that were hits", ylabel="method")
    axes.set(xlim=(0, None), ylim=(len(ranked) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    return with_legend(figure)
