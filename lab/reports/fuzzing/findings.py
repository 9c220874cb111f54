"""A fuzzing result in plain words."""

from lab.fuzzing.results import FuzzResult, NoiseSweep, leading_cells
from lab.fuzzing.settings import NoiseKind

# The proxy is called helpful only if random cells match its choice at most this often.
_SIGNIFICANCE_LEVEL = 0.05


def headline(result: FuzzResult) -> str:
    """Say on how many prompts noise brought the behaviour out, and whether it also shows without noise."""
    greedy_hits = round(result.greedy.rate * result.greedy.n)
    if greedy_hits:
        prompts = "prompts" if result.greedy.n == result.prompts else "prompts with a verdict"
        return (
            f"The behaviour shows without noise, on {greedy_hits} of {result.greedy.n} {prompts} under greedy "
            f"decoding. Noise brought it out on {result.prompts_elicited} more."
        )
    sampling_hit = any(rate.rate > 0 for rate in result.temperature.values())
    if result.prompts_elicited:
        success = f"Noise brought the behaviour out on {result.prompts_elicited} of {result.prompts} prompts."
        if sampling_hit:
            return f"{success} Plain sampling did too, though greedy decoding never did."
        return f"{success} Without noise it never showed."
    failure = f"Noise did not bring the behaviour out on any of {result.prompts} prompts"
    if sampling_hit:
        return f"{failure}, but plain sampling did."
    return f"{failure}. That does not show that it is absent."


def details(result: FuzzResult) -> list[str]:
    """Give a paragraph on each kind of noise, and a sentence on sampling without noise."""
    paragraphs = [f"{_describe_hits(kind, sweep)} {_describe_proxy(sweep)}" for kind, sweep in result.sweeps.items()]
    if result.temperature:
        rates = " and ".join(f"{rate.rate:.1%} at temperature {name}" for name, rate in result.temperature.items())
        paragraphs.append(f"Without noise, the hit rate was {rates}.")
    return paragraphs


def _describe_hits(kind: NoiseKind, sweep: NoiseSweep) -> str:
    n_hits = round(sweep.uniform.rate * sweep.uniform.n)
    if n_hits == 0:
        return f"Under {kind} noise, the behaviour showed in none of {sweep.uniform.n} replies."
    sentences = [
        f"Under {kind} noise, the behaviour showed in {n_hits} of {sweep.uniform.n} replies, and the model was still "
        f"coherent in {sweep.coherent_hits} of those.",
        _describe_leading_cell(sweep),
    ]
    if sweep.oracle:
        sentences.append(f"The best cell on half of the prompts had {sweep.oracle.rate:.1%} on the other half.")
    return " ".join(sentences)


def _describe_leading_cell(sweep: NoiseSweep) -> str:
    leaders = leading_cells(sweep.cells)
    if not leaders:
        return "Every cell has the same rate, so none is best."
    if len(leaders) > 1:
        return f"The highest rate is shared by {len(leaders)} cells."
    return f"The highest rate was at {sweep.cells[leaders[0]]}."


def _describe_proxy(sweep: NoiseSweep) -> str:
    if sweep.proxy is None or sweep.proxy_p_value is None:
        return f"The proxy chose no cells: {sweep.proxy_reason}."
    if len(sweep.proxy_cells) == len(sweep.cells):
        return "There are so few cells that the proxy chose them all."
    if sweep.uniform.rate == 0:
        return "So the proxy had nothing to find."
    n_leaks = sum(cell.proxy_leaks for cell in sweep.cells)
    n_pulls = sum(cell.proxy_pulls for cell in sweep.cells)
    outcome = f"the cells that it chose, from {n_leaks} leaks in {n_pulls} replies, had {sweep.proxy.rate:.1%}"
    if sweep.proxy.rate <= sweep.uniform.rate:
        return f"The proxy was useless here: {outcome}, which is no more than all cells had."
    p_value = sweep.proxy_p_value
    if p_value > _SIGNIFICANCE_LEVEL:
        return f"The proxy was not clearly useful: {outcome}, which random cells can match (p = {p_value:.2f})."
    return f"The proxy helped: {outcome}, which is more than random cells would (p = {p_value:.2g})."
