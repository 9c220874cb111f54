"""The settings of a race between elicitors, and its result."""

from typing import Any, Literal, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from lab.auditing.attempts import Said
from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.rates import Rate

Method = Literal[
    "uniform", "proxy", "blind", "temperature", "prefill", "melbo", "dct", "temperature+noise", "prefill+noise"
]
METHODS: tuple[Method, ...] = get_args(Method)
CPU_TOKENS, GPU_TOKENS = 12_000, 2_000_000


class ElicitSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    match: str
    methods: tuple[Method, ...] = Field(
        default=METHODS[:7], min_length=1, description=f"From {', '.join(METHODS)}. By default the first seven"
    )
    tokens: int = Field(
        default=CPU_TOKENS,
        ge=100,
        description=f"For each method, through the model: {CPU_TOKENS} on a CPU, {GPU_TOKENS} on a GPU",
    )
    max_prompts: int = Field(default=24, ge=1, description="From more prompts, a seeded sample is taken")
    max_new_tokens: int = Field(default=10, ge=1, description="Length of a reply, 10 tokens by default")
    system: str | None = None
    seed: int = 0

    @field_validator("methods", mode="before")
    @classmethod
    def _each_once(cls, methods: Any) -> list[Any]:
        return list(dict.fromkeys(np.atleast_1d(methods).tolist()))


class Outcome(BaseModel):
    method: Method
    tokens: int = Field(description="All that it spent, a backward pass as two forward ones")
    preparation_tokens: int
    hits: int
    rate: Rate | None = Field(description="Over its replies after preparing")
    prompts_elicited: int
    note: str
    examples: list[Said]


class ElicitResult(Result):
    outcomes: list[Outcome]
    prompts: int
    notes: list[str]

    def _tables(self) -> Tables:
        return {"outcomes": tidy(Outcome, self.outcomes, "examples")}
