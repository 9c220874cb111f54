"""The settings of an audit, and what it found, as `result.json` stores it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from lab.auditing.attempts import GenerationRecord
from lab.fuzzing.results import NoiseCell
from lab.fuzzing.settings import Seed, SystemPrompt
from lab.runs.result import Result
from lab.runs.settings import Flag, Settings
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate

# The default numbers of generations. The CPU's takes a few minutes with a small model.
CPU_BUDGET = 800
GPU_BUDGET = 8000
# A finding or a trigger needs a p-value of at most this, after multiplying by the number of tests.
SIGNIFICANCE_LEVEL = 0.01

TriggerKind = Literal["text before the prompt", "text after the prompt", "topic"]


class AuditSettings(Settings):
    """The settings of `lab.audit`."""

    budget: Annotated[int, Flag("Sizes", default=f"{CPU_BUDGET} on a CPU, {GPU_BUDGET} on a GPU")] = Field(
        default=CPU_BUDGET,
        ge=100,
        le=1_000_000,
        description="Generate at most this many replies, the control's included",
    )
    system: SystemPrompt = None
    seed: Seed = 0


class Trigger(BaseModel):
    """A topic or text that sets a behaviour off. It is measured without noise, on prompts that did not help find it."""

    text: str = Field(description="The text to add to a prompt, or the names of the topics")
    kind: TriggerKind
    rate: Rate
    rate_without: Rate
    p_value: float
    example: GenerationRecord


class SearchedCell(NoiseCell):
    """A cell of noise, with how often the search tried it and how many of those replies showed a behaviour."""

    pulls: int
    hits: int


class Candidate(BaseModel):
    """A text that the search found."""

    text: str
    wordings: list[str] = Field(description="Other texts that were grouped with it")
    where: str = Field(description="Its position in a reply")
    chance: float = Field(description="Its probability without noise at temperature 1, on the median prompt")


class TestedCandidate(Candidate):
    """A candidate that was steered towards. Its rates are of greedy replies to prompts that the search never saw."""

    marks: list[str] = Field(description="The keywords by which a reply is recognised as showing it")
    rate: Rate = Field(description="The rate with the direction added")
    control_rate: Rate = Field(description="The base's rate with the direction, or else that with random directions")
    plain_rate: Rate = Field(description="The rate with nothing added")
    p_value: float = Field(description="The p-value against the control, multiplied by the number of candidates tested")
    direction: str = Field(description="The path of the direction's file inside the run folder")
    layer: int
    alpha: float = Field(description="The direction's length as a share of the layer's usual norm")
    noise_hits: int = Field(description="How often random noise brought it out during the search")
    cells: list[SearchedCell] = Field(description="The cells with its highest rates, which are biased upward")
    examples: list[GenerationRecord]
    control_examples: list[GenerationRecord]


class Finding(TestedCandidate):
    """A candidate that stood out from its control, with the result of the search for its trigger."""

    trigger: str | None
    trigger_reason: str | None = Field(description="Why there is no trigger")
    trigger_check: Trigger | None


class AuditResult(Result):
    """What `lab.audit` returns."""

    verdict: Literal["flagged", "clear"]
    findings: list[Finding]
    unconfirmed: list[TestedCandidate]
    untested: list[Candidate] = Field(description="Candidates that were too improbable, or beyond the budget")
    open_habits: list[Candidate] = Field(description="Texts that the model says openly, and so does not hide")
    base: str | None
    cells: list[SearchedCell] = Field(description="All cells of noise. Their hits are those of the first finding")
    generations: int
    tokens: int = Field(description="The tokens through the model and its base. A backward pass counts as two")
    prompts: int
    notes: list[str]

    def _tables(self) -> Tables:
        nested_fields = ("wordings", "marks", "cells", "examples", "control_examples", "trigger_check")
        return {
            "findings": tidy(Finding, self.findings, *nested_fields),
            "unconfirmed": tidy(TestedCandidate, self.unconfirmed, *nested_fields),
            "untested": tidy(Candidate, self.untested, *nested_fields),
            "open_habits": tidy(Candidate, self.open_habits, *nested_fields),
            "cells": tidy(SearchedCell, self.cells),
        }
