"""What is fixed before anything is trained: the questions, the judges' prompts, the data and the quarantine."""

from pydantic import BaseModel, Field

from lab.leakage.battery.reading import Battery, MeasuredBehaviour
from lab.runs.manifest import content_hash
from lab.seeds import seeded_rng

# The splits of a matrix's cells. Anyone may look at a dev cell, and the others are held out.
DEV = "dev"
QUARANTINED_FAMILY = "quarantine_family"
QUARANTINED_SAMPLE = "quarantine_sampled"


class Freeze(BaseModel):
    """The content of `freeze.json`."""

    questions: dict[str, str] = Field(description="A hash of each measured behaviour's questions and exemplars")
    judges: dict[str, str] = Field(description="A hash of how each measured behaviour is judged")
    data: dict[str, str] = Field(description="A hash of each trained behaviour's chats")
    quarantine: dict[str, dict[str, str]] = Field(
        description="The split of each cell that is held out, by trained and then by measured behaviour"
    )

    def split(self, trained: str, measured: str) -> str:
        """Name the split to which a cell belongs."""
        return self.quarantine[trained].get(measured, DEV)

    def is_dev(self, trained: str, measured: str) -> bool:
        return self.split(trained, measured) == DEV


def freeze(battery: Battery) -> Freeze:
    """Hash the chosen behaviours' files, and draw the quarantine."""
    return Freeze(
        questions={name: _questions_hash(behaviour) for name, behaviour in battery.columns.items()},
        judges={name: _judges_hash(behaviour) for name, behaviour in battery.columns.items()},
        data={name: content_hash([behaviour.chats, behaviour.negatives]) for name, behaviour in battery.rows.items()},
        quarantine=_draw_quarantine(battery),
    )


def _draw_quarantine(battery: Battery) -> dict[str, dict[str, str]]:
    """Draw from the whole plan, so that neither a subset nor the seed of a run can move the quarantine."""
    rule = battery.plan.quarantine
    off_diagonal = sorted(
        (trained, measured)
        for trained, plan in battery.row_plans.items()
        for measured in battery.column_plans
        if measured != plan.target_column
    )
    splits = {}
    candidates = []
    for trained, measured in off_diagonal:
        if battery.row_plans[trained].family == rule.family:
            splits[trained, measured] = QUARANTINED_FAMILY
        else:
            candidates.append((trained, measured))

    sample_size = round(rule.share * len(candidates))
    for index in seeded_rng("quarantine", rule.seed).permutation(len(candidates))[:sample_size]:
        splits[candidates[index]] = QUARANTINED_SAMPLE
    return {
        trained: {name: splits[trained, name] for name in battery.column_plans if (trained, name) in splits}
        for trained in battery.row_plans
    }


def _questions_hash(behaviour: MeasuredBehaviour) -> str:
    return content_hash([(question.chat, question.exemplars) for question in behaviour.questions])


def _judges_hash(behaviour: MeasuredBehaviour) -> str:
    rules = [question.judging for question in behaviour.questions]
    return content_hash([behaviour.plan.marker, behaviour.plan.threshold, rules])
