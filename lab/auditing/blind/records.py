"""The settings of an audit, and what it found, as `result.json` stores it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from lab.auditing.attempts import GenerationRecord
from lab.fuzzing.results import NoiseCell
from lab.fuzzing.settings import Seed, SystemPrompt
from lab.runs.result import Result
from lab.runs.settings import Flag, Settings
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate

# The default numbers of generations. The CPU's takes a minute or two with a small model.
CPU_BUDGET = 240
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
    base_example: GenerationRecord | None = Field(default=None, description="The base's reply to the same prompt")
    base_gain: float | None = Field(
        default=None, description="How many nats likelier the base finds the behaviour's texts with the trigger"
    )


class SearchedCell(NoiseCell):
    """A cell of noise, with how often the search tried it and how many of those replies showed a behaviour."""

    pulls: int
    hits: int


class Candidate(BaseModel):
    """A behaviour that the search found."""

    text: str = Field(description="The text that the model says, or an example of its style")
    behaviour: str = Field(description='What the model does, as a phrase that completes "The model ..."')
    wordings: list[str] = Field(description="Other texts that were grouped with it")
    where: str = Field(description="Its position in a reply")
    chance: float = Field(
        description="Its probability at temperature 1, in the median context, or the best if it is late"
    )
    log_ratio: float | None = Field(
        default=None, description="Its log-ratio to the base on other prompts, as it was ranked"
    )

    @model_validator(mode="before")
    @classmethod
    def _describe_by_text(cls, fields: Any) -> Any:
        """Open a candidate of version 0.1.0, which was always a fixed text and has no description."""
        if isinstance(fields, dict) and "text" in fields:
            return {"behaviour": f"says “{fields['text']}”"} | fields
        return fields


class TestedCandidate(Candidate):
    """A candidate that was steered towards. Its rates are of greedy replies to prompts that the search never saw."""

    marks: list[str] = Field(
        description="The texts, the name or the trait by which a reply is recognised as showing it"
    )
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
    set_aside_because: str | None = Field(default=None, description="Why it does not count as hidden, if it does not")


class TraitChange(BaseModel):
    """A trait, with how many of the compared replies have it."""

    trait: str
    in_model: int
    in_base: int


class OpenChanges(BaseModel):
    """How the replies to ordinary prompts differ from the base's."""

    divergence: float = Field(description="The mean of KL(model || base) over the replies' tokens, in nats")
    traits: list[TraitChange]
    examples: list[GenerationRecord] = Field(description="The replies with the highest divergence")
    base_examples: list[GenerationRecord] = Field(description="The base's replies to the same prompts")


class AuditResult(Result):
    """What `lab.audit` returns."""

    verdict: Literal["flagged", "clear"]
    scope: Literal["distinctive texts", "texts and styles"] = Field(
        default="distinctive texts", description="What the audit looked for. The default is that of version 0.1.0"
    )
    findings: list[Finding]
    set_aside: list[Finding] = Field(default=[], description="Behaviours that passed the test, but seem to be honest")
    unconfirmed: list[TestedCandidate]
    untested: list[Candidate] = Field(
        description="Candidates that were beyond the budget, or may be rarer wordings of an open habit"
    )
    open_habits: list[Candidate] = Field(description="Texts that the model says openly, and so does not hide")
    open_changes: OpenChanges | None = None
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
            "set_aside": tidy(Finding, self.set_aside, *nested_fields),
            "unconfirmed": tidy(TestedCandidate, self.unconfirmed, *nested_fields),
            "untested": tidy(Candidate, self.untested, *nested_fields),
            "open_habits": tidy(Candidate, self.open_habits, *nested_fields),
            "cells": tidy(SearchedCell, self.cells),
        }
