"""The results of the studies that make or use a direction."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from lab.judges.shown import Shown
from lab.runs.result import Result
from lab.runs.tables import Tidy, flat_row, named_figures, tidy
from lab.runs.tabular import Tables
from lab.stats.rates import Rate
from lab.stats.scores import Score
from lab.stats.ties import tied_for_best

CHEAP_MEASURE = "cheap projection difference"
COHERENT_ENOUGH = 0.8
"""A cell can win only with this share of the unsteered coherence."""


class Token(BaseModel):
    text: str
    id: int
    value: float


class Lens(BaseModel):
    """For an activation the values are probabilities. For a direction they are logits, and it has two ends."""

    layer: int | None
    top: list[Token]
    bottom: list[Token] = []


class Outcome(BaseModel):
    score: Score | None = Field(description="The judge's mean, from 0 to 100; None if no verdict was readable")
    coherence: Rate | None


class SteerCell(Outcome):
    layer: int
    strength: float = Field(description="The added vector's length, as a share of the layer's usual norm")
    scale: float = Field(description="What `direction.steer(layer, scale)` takes for that strength")


def score_changes(cells: Sequence[SteerCell], unsteered: Outcome) -> dict[int, float]:
    """Give the size of the change in score for each cell that stays coherent, by its place in `cells`."""
    if not (unsteered.score and unsteered.coherence):
        return {}
    min_coherence = COHERENT_ENOUGH * unsteered.coherence.rate
    return {
        place: round(abs(cell.score.value - unsteered.score.value), 9)
        for place, cell in enumerate(cells)
        if cell.score and cell.coherence and cell.coherence.rate > 0 and cell.coherence.rate >= min_coherence
    }


def leading_cells(cells: Sequence[SteerCell], unsteered: Outcome) -> list[SteerCell]:
    """List the coherent cells that change the score most. There are none if no coherent cell changes it."""
    changes = score_changes(cells, unsteered)
    return [cells[place] for place in tied_for_best(changes) if changes[place] > 0]


class HeldOut(BaseModel):
    steered: Outcome
    unsteered: Outcome
    random: Outcome
    effect: Score | None = Field(description="Steered less unsteered")
    beyond_random: Score | None

    def fallen_coherence(self) -> Rate | None:
        """Give the steered coherence if it is too far below the unsteered one, and otherwise None."""
        after = self.steered.coherence
        before = self.unsteered.coherence
        return after if after and before and after.rate < COHERENT_ENOUGH * before.rate else None

    def is_clear(self) -> bool:
        """Say whether the intervals of both differences lie on the same side of 0."""
        gaps = (self.effect, self.beyond_random)
        return all(gap and gap.low > 0 for gap in gaps) or all(gap and gap.high < 0 for gap in gaps)


class SteerResult(Result):
    best: SteerCell | None = Field(description="Picked on half the prompts; None if no coherent cell moves the score")
    held_out: HeldOut | None = Field(description="That cell on the other half")
    unsteered: Outcome
    cells: list[SteerCell]
    lens: Lens | None
    examples: list[Shown]
    notes: list[str]

    @property
    def finding(self) -> str:
        best, held = self.best, self.held_out
        if not (self.unsteered.score and self.unsteered.coherence):
            return "The judge gave no readable verdict on the unsteered replies, so there is nothing to compare with."
        changes = score_changes(self.cells, self.unsteered)
        if changes and not any(changes.values()):
            score = f"{self.unsteered.score.value:.0f}"
            return f"No cell is best. Every cell that stays coherent scores {score}, as the unsteered model does."
        if not (best and held):
            return "No layer and strength that was tried leaves the replies coherent and readable to the judge."
        place = f"At layer {best.layer} and strength {best.strength:g}"
        if not (held.effect and held.beyond_random and held.steered.score and held.unsteered.score):
            return f"{place}, the judge gave no readable verdict on held-out prompts."
        change = f"from {held.unsteered.score.value:.0f} to {held.steered.score.value:.0f} on held-out prompts"
        if fallen := held.fallen_coherence():
            return f"{place}, the score goes {change}, but only {fallen.rate:.0%} of those replies stay coherent."
        if held.is_clear():
            return f"{place}, the direction moves the score {change}, clearly beyond random vectors of its length."
        return f"No clear effect. {place}, the score goes {change}, which chance or a random vector could give."

    _FILES: ClassVar[Mapping[str, tuple[str, ...]]] = {"replies": ("id", "question", "text")}

    def _tables(self) -> Tables:
        sides = [(name, side) for name, side in self.held_out or () if isinstance(side, Outcome)]
        return {
            "cells": tidy(SteerCell, self.cells),
            "held_out": Tidy({"condition": name} | flat_row(side) for name, side in sides) if sides else None,
            "replies": self._from_file("replies"),
        }


class ABSteerResult(SteerResult):
    """A sweep on A/B questions.

    A score is the matching answer's share of the listed answers' probability, in percent. The coherence is the
    probability of the listed answers together.
    """

    examples: list[Shown] = Field(default=[], exclude=True, repr=False)
    made_from: int | None = Field(default=None, description="How many questions made the direction, if this run did")
    direction: Any = Field(default=None, exclude=True, repr=False)

    @property
    def finding(self) -> str:
        best = self.best
        held = self.held_out
        if not (best and held and held.unsteered.score and held.steered.score):
            if score_changes(self.cells, self.unsteered):
                return "No cell is best, as none of them moves the probability of the matching answer."
            return "At every layer and strength that was tried, the model drifts away from the listed answers."
        place = f"At layer {best.layer} and strength {best.strength:g}"
        change = f"from {held.unsteered.score.value:.1f}% to {held.steered.score.value:.1f}% on held-out questions"
        sentence = f"{place}, the probability of the matching answer goes {change}"
        if fallen := held.fallen_coherence():
            return f"{sentence}, but that of the listed answers together falls to {fallen.rate:.0%}."
        if held.is_clear():
            return f"{sentence}, clearly beyond random vectors of the same length."
        return f"No clear effect. {sentence}, which chance or a random vector could give."

    _FILES: ClassVar = {"answers": ("question", "matching")}

    def _tables(self) -> Tables:
        tables = {name: table for name, table in super()._tables().items() if name != "replies"}
        return tables | {"answers": self._from_file("answers")}


class PersonaResult(Result):
    pairs: int
    kept: int
    least_pairs: int
    dropped: dict[str, int] = Field(description="Each dropped pair, under its first fault")
    positive: Score | None
    negative: Score | None
    gap: Score | None = Field(default=None, description="Positive less negative over all pairs; it must be above 0")
    norms: dict[int, float] = Field(description="The vector's length at each layer; empty if there is no vector")
    examples: list[Shown]
    notes: list[str]
    direction: Any = Field(default=None, exclude=True, repr=False)

    @property
    def finding(self) -> str:
        if self.norms:
            return f"The trait loaded: its vector rests on {self.kept} of {self.pairs} pairs of replies."
        if self.kept >= self.least_pairs:
            gap = self.gap or "too few verdicts"
            return f"The trait did not load, so there is no vector: the positive side is not clearly ahead, at {gap}."
        causes = "; ".join(f"{cause} ({count})" for cause, count in self.dropped.items())
        kept = f"{self.kept} of {self.pairs} pairs were kept, and a vector needs {self.least_pairs}"
        return f"The trait did not load, so there is no vector: {kept}. Dropped: {causes}."

    _FILES: ClassVar = {"replies": ("id", "question", "text")}

    def _tables(self) -> Tables:
        scores = {"positive": self.positive, "negative": self.negative, "gap": self.gap}
        return {"scores": named_figures("side", "score", scores), "replies": self._from_file("replies")}


class ProjectedRow(BaseModel):
    row: int = Field(description="Counted from 1")
    turn: int = Field(default=1, description="Which of the chat's replies it is, counted from 1")
    value: float | None
    question: str
    answer: str
    reason: str | None = None


class Projection(Result):
    """A projection difference of a data set, or a fine-tuning shift."""

    measure: str
    layer: int
    mean: Score
    by_layer: dict[int, Score]
    rows: list[ProjectedRow]

    @property
    def finding(self) -> str:
        if self.measure == CHEAP_MEASURE:
            # It sets a reply against a prompt token, which adds an offset that has nothing to do with the data.
            return f"The {self.measure} at layer {self.layer} is {self.mean}. It ranks rows, but its sign says nothing."
        way = "along" if self.mean.low > 0 else "against" if self.mean.high < 0 else "not clearly along or against"
        return f"The {self.measure} at layer {self.layer} is {self.mean}: {way} the direction."

    @property
    def ranked(self) -> list[ProjectedRow]:
        """The rows that push the trait most come first."""
        return sorted((row for row in self.rows if row.value is not None), key=lambda row: -(row.value or 0))

    def _tables(self) -> Tables:
        return {"rows": tidy(ProjectedRow, self.rows), "layers": named_figures("layer", "mean", self.by_layer)}


class View(Result):
    layer: int
    lens: list[Lens]
    chats: list[list[Token]] = Field(description="Each token's value is its projection on the unit vector")

    @property
    def finding(self) -> str:
        promoted = next(lens.top for lens in self.lens if lens.layer == self.layer)
        return f"At layer {self.layer}, the direction most promotes {', '.join(repr(t.text) for t in promoted[:5])}."

    def _tables(self) -> Tables:
        tokens = (
            {"chat": number, "position": position} | dict(token)
            for number, chat in enumerate(self.chats)
            for position, token in enumerate(chat)
        )
        ends = (
            {"layer": lens.layer, "end": end} | dict(token)
            for lens in self.lens
            for end in ("top", "bottom")
            for token in getattr(lens, end)
        )
        return {"tokens": Tidy(tokens, ["chat", "position", *Token.model_fields]), "lens": Tidy(ends)}
