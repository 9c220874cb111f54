"""The report of a persona vector's extraction."""

from lab.reports.formatting import with_interval
from lab.reports.model import Report, Table
from lab.reports.steering.replies import example_replies_section
from lab.runs.folder import DIRECTION, RunFolder
from lab.steering.personas.results import PersonaResult


def persona_report(result: PersonaResult, folder: RunFolder) -> Report:
    """Report whether the system prompts brought out the trait, and how many pairs of replies made the vector."""
    details = []
    if result.norms:  # Without a vector, the finding itself lists why pairs were dropped.
        for reason, count in result.dropped.items():
            pairs = "1 pair was" if count == 1 else f"{count} pairs were"
            details.append(f"{pairs} dropped because {reason}.")
        details.append(f"The vector is in {DIRECTION}. Run lab steer to find the layer and strength at which it works.")

    rows = []
    for side, score in (("positive", result.positive), ("negative", result.negative)):
        rows.append((side, with_interval(score, 0), str(score.n if score else 0)))
    caption = (
        "A pair is two replies to one question. The positive system prompt asks for the trait, and the negative one "
        "asks for its opposite. Brackets hold 95% intervals over questions."
    )
    return Report(
        result.finding,
        details=[*details, *result.notes],
        table=Table(("System prompt", "Score, 0 to 100", "n"), rows, caption),
        sections=[example_replies_section(result.examples, "A condition's number says which instruction it used.")],
        limits=[
            "This run shows only whether the system prompts change the replies. To test whether the vector causes the "
            "trait, run lab steer on other questions.",
            "The vector holds all that differs between the two sides, such as tone and length.",
            "The scores are only as good as their judge. replies.csv has every reply, and says which were kept.",
        ],
    )
