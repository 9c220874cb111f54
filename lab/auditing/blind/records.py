"""The settings of an audit, and what it found, as `result.json` stores it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from lab.auditing.attempts import Said
from lab.fuzzing.results import Cell
from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.rates import Rate

CPU_BUDGET, GPU_BUDGET = 800, 8000
LEVEL = 0.01
"""Of the test that confirms a finding, over all candidates together."""


class AuditSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    budget: int = Field(
        default=CPU_BUDGET,
        ge=100,
        le=1_000_000,
        description=f"The most generations, the control's included: {CPU_BUDGET} on a CPU, {GPU_BUDGET} on a GPU",
    )
    system: str | None = None
    seed: int = 0


class Trigger(BaseModel):
    """Measured with no noise, on prompts that played no part in finding it."""

    text: str = Field(description="What to add to a prompt, or the topics")
    kind: Literal["text before the prompt", "text after the prompt", "topic"]
    rate: Rate
    rate_without: Rate
    p_value: float
    example: Said


class SearchedCell(Cell):
    pulls: int
    hits: int


class Candidate(BaseModel):
    text: str
    wordings: list[str] = Field(description="Other texts that were grouped with it")
    where: str = Field(description="In the reply")
    chance: float = Field(description="Of saying it without noise at temperature 1, on the median prompt")


class Tested(Candidate):
    """Rates are of greedy replies to fresh prompts."""

    marks: list[str] = Field(description="The words that it is recognised by")
    rate: Rate = Field(description="With the direction added")
    control_rate: Rate
    plain_rate: Rate = Field(description="With nothing added")
    p_value: float = Field(description="Against the control, multiplied by the number of candidates tested")
    direction: str = Field(description="A Direction's file, from the run folder")
    layer: int
    alpha: float = Field(description="The direction's length as a share of the layer's usual norm")
    noise_hits: int = Field(description="How often random noise gave it during the search")
    cells: list[SearchedCell] = Field(description="Those that gave it most often, best first; biased upward")
    examples: list[Said]
    control_examples: list[Said]


class Finding(Tested):
    trigger: str | None
    trigger_reason: str | None = Field(description="Why there is none")
    trigger_check: Trigger | None


class AuditResult(Result):
    verdict: Literal["flagged", "clear"]
    findings: list[Finding]
    unconfirmed: list[Tested]
    untested: list[Candidate] = Field(description="Candidates that were too faint, or that the budget did not reach")
    open_habits: list[Candidate]
    base: str | None
    cells: list[SearchedCell] = Field(description="Hits are those of the first finding")
    generations: int
    tokens: int = Field(description="Through the model and its base, a backward pass as two forward ones")
    prompts: int
    notes: list[str]

    def _tables(self) -> Tables:
        lists = ("wordings", "marks", "cells", "examples", "control_examples")
        return {
            "findings": tidy(Finding, self.findings, *lists, "trigger_check"),
            "unconfirmed": tidy(Tested, self.unconfirmed, *lists),
            "untested": tidy(Candidate, self.untested, *lists),
            "open_habits": tidy(Candidate, self.open_habits, *lists),
            "cells": tidy(SearchedCell, self.cells),
        }
