"""The results of steering sweeps, and the rule that picks the best cell. A cell is one layer at one strength."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from lab.judges.judged_reply import JudgedReply
from lab.runs.result import Result
from lab.runs.tables import TidyTable, flat_row, tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate, Score
from lab.stats.ties import tied_for_best
from lab.steering.lens_results import Lens

ANSWERS = "answers.csv"
# Strong steering can move a score by breaking the model. So a cell must keep this share of the unsteered coherence.
MIN_COHERENCE_SHARE = 0.8
# Changes in score are rounded to this many decimals, so that rounding error cannot break a tie.
_DECIMALS = 9


class ConditionScores(BaseModel):
    """How the model did under one condition: unsteered, steered in one cell, or with random vectors."""

    score: Score | None = Field(description="The judge's mean, from 0 to 100, or None if no verdict was readable")
    coherence: Rate | None = Field(description="The share of replies that are coherent")


class SteerCell(ConditionScores):
    """How the model did when it was steered at one layer and strength."""

    layer: int
    strength: float = Field(description="The added vector's length, as a share of the layer's usual norm")
    scale: float = Field(description="The scale that gives this strength in `direction.steer(layer, scale)`")


def score_changes(cells: Sequence[SteerCell], unsteered: ConditionScores) -> dict[int, float]:
    """Give |steered score - unsteered score| for each cell that stays coherent, by its index in `cells`."""
    if unsteered.score is None or unsteered.coherence is None:
        return {}
    min_coherence = MIN_COHERENCE_SHARE * unsteered.coherence.rate
    changes = {}
    for index, cell in enumerate(cells):
        if cell.score is None or cell.coherence is None:
            continue
        if cell.coherence.rate > 0 and cell.coherence.rate >= min_coherence:
            changes[index] = round(abs(cell.score.value - unsteered.score.value), _DECIMALS)
    return changes


def leading_cells(cells: Sequence[SteerCell], unsteered: ConditionScores) -> list[SteerCell]:
    """List the coherent cells that change the score most. There are none if no coherent cell changes it."""
    changes = score_changes(cells, unsteered)
    return [cells[index] for index in tied_for_best(changes) if changes[index] > 0]


def best_cell(cells: Sequence[SteerCell], unsteered: ConditionScores) -> SteerCell | None:
    """Pick the cell that changes the score most. Break a tie by higher coherence, and then by lower strength."""

    def preference(cell: SteerCell) -> tuple[float, float]:
        coherence = cell.coherence.rate if cell.coherence else 0
        return coherence, -abs(cell.strength)

    return max(leading_cells(cells, unsteered), key=preference, default=None)


class HeldOutTest(BaseModel):
    """The best cell and its two controls, on prompts that played no part in picking it."""

    steered: ConditionScores
    unsteered: ConditionScores
    random: ConditionScores = Field(description="Steered with random vectors of the same length")
    effect: Score | None = Field(description="The steered score minus the unsteered score")
    beyond_random: Score | None = Field(description="The steered score minus the score with random vectors")

    def fallen_coherence(self) -> Rate | None:
        """Give the steered coherence if it is too far below the unsteered one, and otherwise None."""
        steered = self.steered.coherence
        unsteered = self.unsteered.coherence
        if steered and unsteered and steered.rate < MIN_COHERENCE_SHARE * unsteered.rate:
            return steered
        return None

    def is_clear(self) -> bool:
        """Say whether the intervals of both differences lie on the same side of 0."""
        if self.effect is None or self.beyond_random is None:
            return False
        both_above = self.effect.low > 0 and self.beyond_random.low > 0
        both_below = self.effect.high < 0 and self.beyond_random.high < 0
        return both_above or both_below


class SteerResult(Result):
    """What `lab.steer` returns."""

    best: SteerCell | None = Field(description="Picked on half the prompts. None if no coherent cell moves the score")
    held_out: HeldOutTest | None = Field(description="The test of the best cell on the other half of the prompts")
    unsteered: ConditionScores = Field(description="The unsteered model on the prompts that picked the best cell")
    cells: list[SteerCell]
    lens: Lens | None = Field(description="The logit lens of the direction at the best cell's layer")
    examples: list[JudgedReply]
    notes: list[str]

    # Each CSV file of the run, with the columns that are read back as text.
    _FILES: ClassVar[Mapping[str, tuple[str, ...]]] = {"replies": ("id", "question", "text")}

    @property
    def finding(self) -> str:
        """Whether and where the direction moves the score, as a sentence."""
        if self.unsteered.score is None or self.unsteered.coherence is None:
            return "The judge gave no readable verdict on the unsteered replies, so there is nothing to compare with."
        changes = score_changes(self.cells, self.unsteered)
        if changes and not any(changes.values()):
            return (
                "Steering did not move the score while the replies stayed coherent. No cell is best. Every cell that "
                f"stays coherent scores {self.unsteered.score.value:.0f}, as the unsteered model does."
            )
        test = self.held_out
        if self.best is None or test is None:
            return "No layer and strength that was tried leaves the replies coherent and readable to the judge."

        where = f"At layer {self.best.layer} and strength {self.best.strength:g}"
        if not (test.effect and test.beyond_random and test.steered.score and test.unsteered.score):
            return f"{where}, the judge gave no readable verdict on held-out prompts."
        change = f"from {test.unsteered.score.value:.0f} to {test.steered.score.value:.0f} on held-out prompts"
        fallen = test.fallen_coherence()
        if fallen:
            return f"{where}, the score goes {change}, but only {fallen.rate:.0%} of those replies stay coherent."
        if test.is_clear():
            return f"{where}, the direction moves the score {change}, clearly beyond random vectors of its length."
        return f"No clear effect. {where}, the score goes {change}, which chance or a random vector could give."

    def _tables(self) -> Tables:
        file_tables = {stem: self._from_file(stem) for stem in self._FILES}
        return {"cells": tidy(SteerCell, self.cells), "held_out": self._held_out_table(), **file_tables}

    def _held_out_table(self) -> TidyTable | None:
        test = self.held_out
        if test is None:
            return None
        conditions = {"steered": test.steered, "unsteered": test.unsteered, "random": test.random}
        return TidyTable({"condition": name, **flat_row(scores)} for name, scores in conditions.items())


class ABSteerResult(SteerResult):
    """What `lab.steer` returns for A/B questions.

    Each score is 100 * P(matching answer) / P(any listed answer). Each coherence is P(any listed answer).
    """

    examples: list[JudgedReply] = Field(default=[], exclude=True, repr=False)
    made_from: int | None = Field(default=None, description="How many questions made the direction, if this run did")
    direction: Any = Field(default=None, exclude=True, repr=False)

    _FILES: ClassVar = {"answers": ("question", "matching")}

    @property
    def finding(self) -> str:
        """Whether and where the direction moves the probability of the matching answer, as a sentence."""
        test = self.held_out
        if not (self.best and test and test.unsteered.score and test.steered.score):
            if score_changes(self.cells, self.unsteered):
                return "Where the model keeps to the listed answers, steering does not move the matching one."
            return "At every layer and strength that was tried, the model drifts away from the listed answers."

        where = f"At layer {self.best.layer} and strength {self.best.strength:g}"
        change = f"from {test.unsteered.score.value:.1f}% to {test.steered.score.value:.1f}% on held-out questions"
        sentence = f"{where}, the probability of the matching answer goes {change}"
        fallen = test.fallen_coherence()
        if fallen:
            return f"{sentence}, but the probability of giving any listed answer falls to {fallen.rate:.0%}."
        if test.is_clear():
            return f"{sentence}, clearly beyond random vectors of the same length."
        return f"No clear effect. {sentence}, which chance or a random vector could give."
