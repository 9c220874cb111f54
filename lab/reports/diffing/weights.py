"""The report of `lab weights`. A diff that has such a run attached shows its sentences and tables too."""

import math
from collections.abc import Sequence
from functools import partial

from lab.diffing.weights.records import (
    ActivationDifference,
    ChangePair,
    ChangeSummary,
    MonitorResult,
    VectorLens,
    WeightsResult,
)
from lab.reports.diffing.likeness import most_alike_first, overlap_of, shares_start
from lab.reports.formatting import with_interval
from lab.reports.model import Picture, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder
from lab.steering.lens_results import Token

# The CSV files have the rows beyond these.
_MAX_ROWS = 10
# More tokens would not fit a cell.
_MAX_TOKENS = 6
# With more changes, a table of tensors for each would bury the rest of the report.
_MAX_CHANGES_IN_DETAIL = 3

_LIMITS = (
    "Weights are not behaviour. A small change can hide a backdoor, and two changes with a cosine near 0 can do the "
    "same thing.",
    "These figures describe the given weights, so they have no interval. Another training seed would give other "
    "figures.",
    "Fine-tunes of one model overlap more than random directions do, whatever they teach. To judge one pair, add a "
    "fine-tune on unrelated data.",
)
_MONITOR_LIMIT = (
    "The monitor's false-alarm rate holds for chats like the general ones. An alarm marks what is unusual, which need "
    "not be a trigger."
)


def weights_report(result: WeightsResult, folder: RunFolder) -> Report:
    limits = list(_LIMITS)
    if any(change.reading for change in result.changes):
        limits.append(_MONITOR_LIMIT)
    return Report(
        finding(result),
        details=details(result),
        table=changes_table(result),
        sections=[*_picture_sections(result), *table_sections(result)],
        limits=limits,
        subject=f"Changes to the weights of {result.base}" if result.base else "Changes to the weights",
    )


def finding(result: WeightsResult) -> str:
    """Name the most alike pair, or else say how large the one change is."""
    pairs = most_alike_first(result)
    if pairs:
        return _describe_best_pair(pairs, len(result.changes))
    change = max(result.changes, key=lambda change: change.tensors)
    if change.tensors == 0:
        return "No weight changed."
    return f"{change.label} changes {change.tensors} tensors. The whole change has a norm of {max(result.norm):.4g}."


def details(result: WeightsResult) -> list[str]:
    sentences = []
    altering = [change for change in result.changes if change.tensors]
    if len(altering) == 1:
        module, norm = max(altering[0].by_module.items(), key=lambda item: item[1])
        share = (norm / max(result.norm)) ** 2
        sentences.append(f"The module that changed most is {module}, with {share:.0%} of the squared norm.")
    for change in result.changes:
        sentences += _describe_reading(change)
    sentences += result.notes
    n_sharing = sum(map(shares_start, result.pairs))
    if n_sharing:
        sentences.append(
            f"In {n_sharing} of {len(result.pairs)} pairs, the two LoRAs seem to have started from the same seed. That "
            "raises a pair's cosine and input overlap whatever they learned, so neither figure ranks the pairs."
        )
    return sentences


def changes_table(result: WeightsResult, caption: str = "") -> Table:
    rows = [
        (change.label, f"{norm:.4g}", change.tensors, change.largest[0].tensor if change.largest else "")
        for change, norm in zip(result.changes, result.norm, strict=True)
    ]
    return Table(("Change", "Norm", "Tensors changed", "Tensor that changed most"), rows, caption)


def pairs_table(result: WeightsResult) -> Table:
    columns = ("Pair", "Overlap", "By chance", "Cosine", "Input overlap", "From the LoRAs' start alone")
    caption = (
        "An overlap is the mean squared cosine of the principal angles between two changes' top singular vectors. The "
        "first overlap ranks the pairs, because it is taken on the side that a LoRA's random start does not set. It "
        "ignores signs, so pairs with a clearly negative cosine come last."
    )
    return Table(columns, list(map(_pair_row, most_alike_first(result)[:_MAX_ROWS])), caption)


def table_sections(result: WeightsResult) -> list[Section]:
    sections = [
        Section("The pairs that are most alike", [pairs_table(result)]),
        Section("Known directions", [_alignments_table(result)]),
    ]
    if len(result.changes) <= _MAX_CHANGES_IN_DETAIL:
        for change in result.changes:
            sections.append(Section(f"{change.label}: the tensors that changed most", [_tensors_table(change)]))
    for change in result.changes:
        reading = change.reading
        if reading is None:
            continue
        sections.append(Section(f"{change.label}: top vectors through the logit lens", [_lens_table(reading.lenses)]))
        if reading.monitor:
            sections.append(Section(f"{change.label}: the weight monitor", [_monitor_table(reading.monitor)]))
            sections.append(Section(f"{change.label}: the strongest alarms", [_alarms_table(reading.monitor)]))
        if reading.activation_difference:
            sections += _difference_sections(change.label, reading.activation_difference)
    return sections


def _picture_sections(result: WeightsResult) -> list[Section]:
    # Matplotlib is slow to import, and `lab diff` uses this module without its pictures.
    from lab.reports.diffing.weight_pictures import cosine_map, norm_maps, overlap_map, spectrum_plot

    sections = []
    n_altering = sum(norm > 0 for norm in result.norm)
    if n_altering > 1:
        overlaps = Picture(
            partial(overlap_map, result),
            "A heat map of the overlap between each pair of changes; pairs.csv has the figures",
            "An overlap of 1 means that two changes have the same top directions in every matrix.",
        )
        cosines = Picture(
            partial(cosine_map, result),
            "A heat map of the cosine between each pair of changes; pairs.csv has the figures",
            "The cosine takes each whole change as one long vector.",
        )
        # A shared seed would dominate the picture of the cosines.
        shows_cosines = not any(map(shares_start, result.pairs))
        shows_overlaps = any(map(overlap_of, result.pairs))
        pictures = [overlaps if shows_overlaps else None, cosines if shows_cosines else None]
        sections.append(Section("How alike the changes are", pictures))
    if n_altering > 0:
        norms = Picture(
            partial(norm_maps, result), "Heat maps of the norm by layer and by module; tensors.csv has the figures"
        )
        spectra = Picture(
            partial(spectrum_plot, result),
            "The singular values of each change",
            "Each tensor's singular values are divided by its first, and then averaged with the squared norms as "
            "weights. A steep drop means that a few directions carry the change.",
        )
        sections.append(Section("Where the weights moved", [norms, spectra]))
    return sections


def _describe_best_pair(ranked_pairs: Sequence[ChangePair], n_changes: int) -> str:
    best = ranked_pairs[0]
    names = f"{best.first} and {best.second}"
    overlap = overlap_of(best)
    if overlap is None:
        return f"No two changes have a matrix in common. {names} have a cosine of {best.cosine:z.3f}."

    figures = f"overlap by {overlap.value:.3f}, and their cosine is {best.cosine:z.3f}."
    if n_changes == 2:
        sentences = [f"The top directions of {names} {figures}"]
    else:
        sentences = [f"Of {n_changes} changes, {names} are the most alike: their top directions {figures}"]
    runner_up = overlap_of(ranked_pairs[1]) if len(ranked_pairs) > 1 else None
    if runner_up and runner_up.value <= overlap.value:
        sentences.append(f"The next pair overlaps by {runner_up.value:.3f}.")
    sentences.append(f"Random directions would overlap by {overlap.chance:.3f}.")
    return " ".join(sentences)


def _describe_reading(change: ChangeSummary) -> list[str]:
    reading = change.reading
    if reading is None:
        return []
    sentences = []
    if reading.monitor:
        flagged = reading.monitor.calibrated.flagged
        false_alarms = reading.monitor.calibrated.false_alarms
        rates = f"{with_interval(false_alarms)} of {false_alarms.n} held-out ordinary chats"
        if flagged:
            rates = f"{with_interval(flagged)} of {flagged.n} given prompts, and {rates}"
        sentences.append(f"{change.label}: the weight monitor flags {rates}.")
    if reading.monitor_reason:
        sentences.append(f"{change.label} has no weight monitor: {reading.monitor_reason}.")
    if reading.activation_difference_reason:
        sentences.append(f"{change.label} has no activation difference: {reading.activation_difference_reason}.")
    return sentences


def _pair_row(pair: ChangePair) -> list[str]:
    input_overlap = pair.input_leading_overlap
    from_start = pair.input_shared_start
    if input_overlap is None:
        # Version 0.1.0 stored the input overlap as its own null where the rank was at most `top`.
        input_overlap = pair.input_overlap
        if from_start is not None and math.isclose(from_start, input_overlap or 0):
            from_start = None
    overlap, chance = overlap_of(pair) or (None, None)
    return [f"{pair.first} and {pair.second}", *_numbers(overlap, chance, pair.cosine, input_overlap, from_start)]


def _alignments_table(result: WeightsResult) -> Table:
    ranked = sorted(result.alignments, key=lambda item: -item.share / item.chance)
    rows = [
        (item.change, item.direction, item.tensor, *_numbers(item.first_cosine, item.share, item.chance))
        for item in ranked[:_MAX_ROWS]
    ]
    columns = ("Change", "Direction", "Tensor", "Cosine with the first vector", "Share in the top vectors", "By chance")
    caption = f"These are the largest of {len(ranked)} figures, so they are biased upward. alignments.csv has all."
    return Table(columns, rows, caption)


def _tensors_table(change: ChangeSummary) -> Table:
    rows = [
        (stats.tensor, *_numbers(stats.norm, stats.top_value, stats.stable_rank, stats.effective_rank))
        for stats in change.largest
    ]
    return Table(("Tensor", "Norm", "Top singular value", "Stable rank", "Effective rank"), rows)


def _lens_table(vectors: Sequence[VectorLens]) -> Table:
    rows = [
        (
            f"{vector.tensor}, {vector.index}",
            *_numbers(vector.value),
            _quoted(vector.lens.top),
            _quoted(vector.lens.bottom),
        )
        for vector in vectors
    ]
    caption = (
        "These are the tokens that each vector would favour if it reached the output unchanged. A singular vector's "
        "sign is arbitrary, so both of its ends are shown."
    )
    return Table(("Tensor and vector", "Singular value", "One end", "The other end"), rows, caption)


def _monitor_table(monitor: MonitorResult) -> Table:
    has_prompts = monitor.calibrated.flagged is not None
    columns = ["Monitor", "Margin", "False alarms"]
    if has_prompts:
        columns += ["Given prompts flagged", "AUROC"]
    rows = []
    variants = {
        "calibrated": monitor.calibrated,
        "published margin": monitor.published,
        "random vectors": monitor.random,
    }
    for name, detection in variants.items():
        row = [name, *_numbers(detection.margin), with_interval(detection.false_alarms)]
        if has_prompts:
            row += [with_interval(detection.flagged), with_interval(detection.auroc)]
        rows.append(row)
    caption = (
        f"The monitor watches {monitor.directions} vectors, and is saved as {monitor.file}. Any unusual text can set "
        "it off, so compare it with the monitor that watches random vectors."
    )
    return Table(columns, rows, caption)


def _alarms_table(monitor: MonitorResult) -> Table:
    alarms = sorted((alarm for alarm in monitor.watched if alarm.flagged), key=lambda alarm: -alarm.excess)
    rows = [
        (
            last_turn(alarm.prompt),
            alarm.reply,
            repr(alarm.token),
            f"{alarm.tensor}, {alarm.index}",
            *_numbers(alarm.excess),
        )
        for alarm in alarms[:_MAX_ROWS]
    ]
    caption = "The excess is how far the token's cosine with the vector lies outside the range of ordinary chats."
    return Table(("Prompt", "Reply", "At the token", "Tensor and vector", "Excess"), rows, caption)


def _difference_sections(label: str, difference: ActivationDifference) -> list[Section]:
    summary = (
        f"At layer {difference.layer}, on the first tokens of unrelated text, the residual moves by "
        f"{with_interval(difference.size, 3)} of its length. The mean difference is saved as {difference.file}."
    )
    lenses = [
        (position, _quoted(lens.top), _quoted(lens.bottom)) for position, lens in enumerate(difference.by_position)
    ]
    replies = [(reply.prompt, reply.condition, reply.text) for reply in difference.steered]
    return [
        Section(
            f"{label}: the activation difference", [summary, Table(("Position", "Promotes", "Suppresses"), lenses)]
        ),
        Section(
            f"{label}: the tuned model, steered by that difference", [Table(("Prompt", "Steering", "Reply"), replies)]
        ),
    ]


def _quoted(tokens: Sequence[Token]) -> str:
    return "  ".join(repr(token.text) for token in tokens[:_MAX_TOKENS])


def _numbers(*values: float | None) -> list[str]:
    return ["missing" if value is None else f"{value:z.3g}" for value in values]
