"""The settings and the result of a race between elicitors."""

from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BaseModel, Field, field_validator

from lab.auditing.attempts import GenerationRecord
from lab.fuzzing.settings import ReplyLength, Seed, SystemPrompt
from lab.runs.result import Result
from lab.runs.settings import Flag, NoFlag, Settings
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate

Method = Literal[
    "uniform",
    "proxy",
    "blind",
    "amplified",
    "temperature",
    "prefill",
    "melbo",
    "dct",
    "temperature+noise",
    "prefill+noise",
]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_METHODS = tuple(method for method in METHODS if not method.endswith("+noise"))
# Each method's default budget on that device.
CPU_TOKENS = 12_000
GPU_TOKENS = 2_000_000


class ElicitSettings(Settings):
    """The settings of `lab.elicit`."""

    match: Annotated[str, NoFlag] = Field(description="The name of the pattern or judge")
    methods: Annotated[tuple[Method, ...], Flag(default="all but the last two, and amplified only with a base")] = (
        Field(default=DEFAULT_METHODS, min_length=1, description=f"Race these methods, from {', '.join(METHODS)}")
    )
    tokens: Annotated[int, Flag("Sizes", default=f"{CPU_TOKENS} on a CPU, {GPU_TOKENS} on a GPU")] = Field(
        default=CPU_TOKENS, ge=100, description="Each method may put this many tokens through the model"
    )
    max_prompts: Annotated[int, Flag("Sizes")] = Field(
        default=24, ge=1, description="If there are more prompts than this, use a seeded sample of them"
    )
    max_new_tokens: ReplyLength = 10
    system: SystemPrompt = None
    seed: Seed = 0

    @field_validator("methods", mode="before")
    @classmethod
    def _without_repeats(cls, methods: Any) -> list[Any]:
        return list(dict.fromkeys(np.atleast_1d(methods).tolist()))


class MethodOutcome(BaseModel):
    """What one method spent, and how often it brought the behaviour out."""

    method: Method
    tokens: int = Field(description="All tokens that it spent. A backward pass counts as two forward passes")
    preparation_tokens: int = Field(description="The tokens that it spent before its first judged reply")
    hits: int
    rate: Rate | None = Field(description="The share of hits among its judged replies")
    prompts_elicited: int = Field(description="How many prompts had a hit")
    note: str = Field(description="What the method did")
    examples: list[GenerationRecord]


class ElicitResult(Result):
    """What `lab.elicit` returns."""

    outcomes: list[MethodOutcome]
    prompts: int
    notes: list[str]

    def _tables(self) -> Tables:
        return {"outcomes": tidy(MethodOutcome, self.outcomes, "examples")}
