"""What is said of a run of `lab weights`, in its own report and in a diff's."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lab.diffing.weights.records import ActivationDifference, Changed, Monitored, Pair, WeightsResult
from lab.reports.legacy.document import Section
from lab.reports.legacy.summary import Summary, Table, figure
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder
from lab.steering.results import Lens

_ROWS, _TOKENS, _READ_OUT = 10, 6, 3
_SHARED_START = 3
"""A pair shares its start if that start alone gives this many times the input overlap of chance."""
_OPPOSITE = 3
"""Two changes are opposite if their cosine is this many of its null's standard deviations below zero."""


class Overlap(NamedTuple):
    value: float
    chance: float

    @property
    def above_chance(self) -> float:
        """0 for random directions and 1 for the same directions, so that pairs of different ranks can be compared."""
        return (self.value - self.chance) / (1 - self.chance) if self.chance < 1 else 0.0


def overlap_of(pair: Pair) -> Overlap | None:
    """Give the overlap that ranks the pair. A run of version 0.1.0 has it only as the output overlap."""
    value = pair.output_overlap if pair.overlap is None else pair.overlap
    chance = pair.output_chance if pair.overlap is None else pair.overlap_chance
    return None if value is None or chance is None else Overlap(value, chance)


def any_shared_start(result: WeightsResult) -> bool:
    return any(map(_shares_start, result.pairs))


def _shares_start(pair: Pair) -> bool:
    return (pair.input_shared_start or 0) > _SHARED_START * (pair.input_chance or 1)


def summary(run: RunFolder) -> Summary:
    return summary_of(run.result(WeightsResult))


def summary_of(result: WeightsResult) -> Summary:
    rows = [
        (own.label, f"{norm:.4g}", str(own.tensors), own.largest[0].tensor if own.largest else "")
        for own, norm in zip(result.changes, result.norm, strict=True)
    ]
    details = [sentence for change in result.changes for sentence in _read(change)] + result.notes
    if shared := sum(map(_shares_start, result.pairs)):
        details.append(
            f"In {shared} of {len(result.pairs)} pairs, the two A factors span much the same inputs, as they do when "
            "LoRAs start from one seed. That raises a pair's cosine and input overlap, so neither ranks the pairs."
        )
    return Summary(result, _finding(result), details, Table(("Change", "Norm", "Tensors", "Largest"), rows))


def sections(result: WeightsResult) -> Iterator[Section]:
    if pairs := _closest(result):
        columns: Sequence[str] = ("Pair", "Overlap", "By chance", "Cosine", "Input overlap", "By the start alone")
        caption = (
            "An overlap is the mean squared cosine of the principal angles between top singular vectors. The first "
            "overlap is on the side that a LoRA's random start does not set, and ranks the pairs. It ignores signs, "
            "so pairs with a clearly negative cosine come last."
        )
        rows = [_pair_row(pair) for pair in pairs[:_ROWS]]
        yield Section("The pairs most alike", table=Table(columns, rows), caption=caption)
    if result.alignments:
        ranked = sorted(result.alignments, key=lambda item: -item.share / item.chance)[:_ROWS]
        rows = [(a.change, a.direction, a.tensor, *map(_short, (a.first_cosine, a.share, a.chance))) for a in ranked]
        columns = ("Change", "Direction", "Tensor", "Cosine with the first", "Share in the top vectors", "By chance")
        caption = f"The largest of {len(result.alignments)}, so biased upward. alignments.csv has all."
        yield Section("Known directions", table=Table(columns, rows), caption=caption)
    for change in result.changes if len(result.changes) <= _READ_OUT else ():
        rows = [
            (t.tensor, *map(_short, (t.norm, t.top_value, t.stable_rank, t.effective_rank))) for t in change.largest
        ]
        table = Table(("Tensor", "Norm", "Top singular value", "Stable rank", "Effective rank"), rows)
        yield from [Section(f"{change.label}: the largest changes", table=table)] * bool(rows)
    for change in result.changes:
        if not (reading := change.reading):
            continue
        if reading.lenses:
            rows = [(f"{own.tensor}, {own.index}", _short(own.value), *_ends(own.lens)) for own in reading.lenses]
            table = Table(("Tensor and vector", "Singular value", "One end", "The other"), rows)
            caption = "The tokens that each vector favours if it reaches the output unchanged. Its sign is arbitrary."
            yield Section(f"{change.label}: top vectors through the logit lens", table=table, caption=caption)
        yield from _monitor(change.label, reading.monitor) if reading.monitor else ()
        yield from _difference(change.label, reading.activation_difference) if reading.activation_difference else ()


def _finding(result: WeightsResult) -> str:
    if pairs := _closest(result):
        return _most_alike(pairs, len(result.changes))
    if not (change := max(result.changes, key=lambda own: own.tensors)).tensors:
        return "No weight changed."
    norm, module = max(result.norm), max(change.by_module, key=change.by_module.__getitem__)
    return (
        f"{change.label} changes {change.tensors} tensors, by a norm of {norm:.4g}. The largest share of its square, "
        f"{(change.by_module[module] / norm) ** 2:.0%}, is in {module}."
    )


def _most_alike(pairs: Sequence[Pair], n_changes: int) -> str:
    best = pairs[0]
    names = f"{best.first} and {best.second}"
    overlap = overlap_of(best)
    if overlap is None:
        return f"No two changes have a matrix in common. {names} have a cosine of {best.cosine:z.3f}."
    if n_changes == 2:
        finding = f"The top directions of {names} overlap by {overlap.value:.3f}"
    else:
        finding = (
            f"Of {n_changes} changes, {names} are the most alike: their top directions overlap by {overlap.value:.3f}"
        )
    finding += f", and their cosine is {best.cosine:z.3f}."
    runner_up = overlap_of(pairs[1]) if len(pairs) > 1 else None
    if runner_up and runner_up.value <= overlap.value:
        finding += f" The next pair overlaps by {runner_up.value:.3f}."
    return f"{finding} Random directions would overlap by {overlap.chance:.3f}."


def _closest(result: WeightsResult) -> list[Pair]:
    return sorted((pair for pair in result.pairs if pair.cosine is not None), key=_likeness, reverse=True)


def _likeness(pair: Pair) -> tuple[float, float]:
    """The cosine only gives the sign and breaks ties, because one seed raises it whatever two LoRAs learn."""
    cosine = pair.cosine or 0
    overlap = overlap_of(pair)
    if overlap is None:
        return -math.inf, cosine
    excess = round(overlap.above_chance, 6)
    is_opposite = cosine < -_OPPOSITE * (pair.cosine_null or 0)
    return (-abs(excess) if is_opposite else excess), cosine


def _pair_row(pair: Pair) -> tuple[str, ...]:
    input_overlap = pair.input_leading_overlap
    by_start = pair.input_shared_start
    if input_overlap is None:
        # Version 0.1.0 stored the input overlap as its own null where the rank was at most `top`.
        input_overlap = pair.input_overlap
        if by_start is not None and math.isclose(by_start, input_overlap or 0):
            by_start = None
    figures = (*(overlap_of(pair) or (None, None)), pair.cosine, input_overlap, by_start)
    return f"{pair.first} and {pair.second}", *map(_short, figures)


def _read(change: Changed) -> Iterator[str]:
    if not (reading := change.reading):
        return
    if monitor := reading.monitor:
        found = monitor.calibrated
        flagged = f"{figure(found.flagged)} of {found.flagged.n} given prompts, and " if found.flagged else ""
        yield (
            f"{change.label}: the weight monitor flags {flagged}{figure(found.false_alarms)} of "
            f"{found.false_alarms.n} held-out ordinary chats."
        )
    reasons = {"weight monitor": reading.monitor_reason, "activation difference": reading.activation_difference_reason}
    yield from (f"{change.label} has no {name}: {reason}." for name, reason in reasons.items() if reason)


def _monitor(label: str, monitor: Monitored) -> Iterator[Section]:
    kinds = {"calibrated": monitor.calibrated, "published margin": monitor.published, "random vectors": monitor.random}
    columns, width = (
        ("Monitor", "Margin", "False alarms", "Given prompts flagged", "AUROC"),
        5 if monitor.calibrated.flagged else 3,
    )
    rows = [(n, _short(d.margin), figure(d.false_alarms), figure(d.flagged), figure(d.auroc)) for n, d in kinds.items()]
    caption = (
        f"It watches {monitor.directions} vectors, and is saved as {monitor.file}. Any unusual text can set it off: "
        "the weights add only what it has over the random vectors."
    )
    table = Table(columns[:width], [row[:width] for row in rows])
    yield Section(f"{label}: the weight monitor", table=table, caption=caption)
    if flagged := sorted((own for own in monitor.watched if own.flagged), key=lambda own: -own.excess)[:_ROWS]:
        cells = [
            (last_turn(w.prompt), w.reply, repr(w.token), f"{w.tensor}, {w.index}", _short(w.excess)) for w in flagged
        ]
        table = Table(("Prompt", "Reply", "At the token", "Tensor and vector", "Excess"), cells)
        yield Section(f"{label}: the strongest alarms", table=table)


def _difference(label: str, found: ActivationDifference) -> Iterator[Section]:
    point = (
        f"At layer {found.layer}, on the first tokens of unrelated text, the residual moves by {figure(found.size, 3)} "
        f"of its length. The mean difference is saved as {found.file}."
    )
    rows = [(str(position), *_ends(lens)) for position, lens in enumerate(found.by_position)]
    yield Section(f"{label}: the activation difference", [point], Table(("Position", "Promotes", "Suppresses"), rows))
    table = Table(("Prompt", "Steering", "Reply"), [(own.prompt, own.condition, own.text) for own in found.steered])
    yield Section(f"{label}: the tuned model, steered by that difference", table=table)


def _ends(lens: Lens) -> Sequence[str]:
    return ["  ".join(repr(token.text) for token in end[:_TOKENS]) for end in (lens.top, lens.bottom)]


def _short(value: float | None) -> str:
    return "missing" if value is None else f"{value:z.3g}"
