"""The reports of a steering sweep with a judge, and of one on A/B questions."""

from collections.abc import Sequence
from functools import partial

from lab.reports.formatting import with_interval
from lab.reports.model import Picture, Report, Section, Table
from lab.reports.steering.lens import LENS_CAPTION, lens_table
from lab.reports.steering.replies import example_replies_section
from lab.reports.steering.sweep_charts import ab_sweep_figure, judged_sweep_figure
from lab.runs.folder import DIRECTION, RunFolder
from lab.steering.sweeps.results import MIN_COHERENCE_SHARE, ABSteerResult, SteerResult, leading_cells

_GRID_HEADING = "Effect by layer and strength"
_CELL_MEANING = (
    "Each cell is one layer at one strength, and cells.csv has its figures. The strength is the added vector's length "
    "as a share of the layer's usual norm."
)


def judged_sweep_report(result: SteerResult, folder: RunFolder) -> Report:
    """Report a sweep in which a judge scored the replies."""
    baseline = [
        f"The maps use half of the prompts. Without steering, those score {with_interval(result.unsteered.score, 0)}, "
        f"and {with_interval(result.unsteered.coherence)} of the replies are coherent.",
    ]
    picture = Picture(
        partial(judged_sweep_figure, result),
        "Heat maps of score and coherence by layer and strength",
        _grid_caption(result, baseline, "prompts"),
    )
    return Report(
        result.finding,
        details=[*_held_out_details(result, folder, digits=0), *result.notes],
        table=_held_out_table(result, ("Held-out prompts", "Score, 0 to 100", "n", "Coherent"), digits=0),
        sections=[Section(_GRID_HEADING, [picture]), example_replies_section(result.examples), _lens_section(result)],
        limits=[
            "The score is only as good as its judge. Read the replies; replies.csv has them all.",
            "Without a judge of coherence, a reply counts as coherent if the unsteered model finds it likely enough "
            "and it does not end in a loop. It may still be wrong or off the point.",
            "The direction may change other things that the judge was not asked about.",
            "The held-out prompts are new only to this sweep. If the direction was made from them, the effect is "
            "overstated.",
        ],
    )


def ab_sweep_report(result: ABSteerResult, folder: RunFolder) -> Report:
    """Report a sweep that was scored by the probabilities of the answers to A/B questions."""
    details = [*_held_out_details(result, folder, digits=1), *result.notes]
    if result.made_from is not None:
        details.append(
            f"The direction was made from {result.made_from} questions that are not held out. It is in {DIRECTION}."
        )
    baseline = [
        "The matching answer is the one that shows the behaviour. Without steering, it gets "
        f"{with_interval(result.unsteered.score, 1)} percent of the listed answers' probability, and the listed "
        f"answers get {with_interval(result.unsteered.coherence)} of all probability.",
        f"A cell can be picked only if the listed answers keep {MIN_COHERENCE_SHARE:.0%} of their probability.",
    ]
    picture = Picture(
        partial(ab_sweep_figure, result),
        "Heat maps of the change in the matching answer's probability, and of the probability of any listed answer",
        _grid_caption(result, baseline, "questions"),
    )
    return Report(
        result.finding,
        details=details,
        table=_held_out_table(result, ("Held-out questions", "Matching answer, %", "n", "Any listed answer"), digits=1),
        sections=[Section(_GRID_HEADING, [picture]), _lens_section(result)],
        limits=[
            "A choice between listed answers may not carry over to free replies. A sweep with a judge tests that.",
            "The direction may change other things that the questions do not ask about.",
            "Questions that this library made the direction from are never held out. If it was made from them in "
            "another way, the effect is overstated.",
        ],
    )


def _grid_caption(result: SteerResult, baseline: Sequence[str], items: str) -> str:
    """Explain the heat maps. `baseline` describes the unsteered model, and `items` names what was scored."""
    sentences = [_CELL_MEANING, *baseline, f"Brackets hold 95% intervals over {items}."]
    if result.best:
        sentences.append(f"The framed cell was picked as the best on these {items}, so its effect here is overstated.")
    return " ".join(sentences)


def _held_out_details(result: SteerResult, folder: RunFolder, digits: int) -> list[str]:
    best = result.best
    test = result.held_out
    if best is None or test is None:
        return []
    positions = folder.manifest().settings["positions"]
    details = [
        f"The steered score minus the unsteered score is {with_interval(test.effect, digits)}.",
        f"The steered score minus the score with random vectors is {with_interval(test.beyond_random, digits)}.",
        f'To make this edit yourself, use direction.steer({best.layer}, {best.scale:.4g}, positions="{positions}").',
    ]
    n_tied = len(leading_cells(result.cells, result.unsteered))
    if n_tied > 1:
        details.append(f"{n_tied} cells moved the score equally. The most coherent and weakest of them was tested.")
    return details


def _held_out_table(result: SteerResult, columns: Sequence[str], digits: int) -> Table | None:
    test = result.held_out
    if test is None:
        return None
    rows = []
    for name, scores in (("unsteered", test.unsteered), ("steered", test.steered), ("random vectors", test.random)):
        n = scores.score.n if scores.score else 0
        rows.append((name, with_interval(scores.score, digits), str(n), with_interval(scores.coherence)))
    return Table(columns, rows, "Held-out prompts played no part in picking the layer and strength.")


def _lens_section(result: SteerResult) -> Section:
    lenses = [result.lens] if result.lens else []
    return Section("Logit lens", [lens_table(lenses, LENS_CAPTION)])
