"""The settings of steering sweeps and persona vectors."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

LEAST_PROMPTS = 4


class _SweepSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    strengths: tuple[float, ...] = Field(
        default=(0.1, 0.2, 0.3, 0.45, 0.6), min_length=1, description="Shares of the layer's usual norm"
    )
    positions: Literal["all", "prompt", "response"] = Field(default="response", description="Where the vector is added")
    system: str | None = None
    seed: int = 0


class SteerSettings(_SweepSettings):
    samples: int = Field(default=1, ge=1, description="Replies to each prompt in each cell")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy")
    max_new_tokens: int = Field(default=40, ge=1, description="The length of a reply")
    max_prompts: int = Field(default=40, ge=LEAST_PROMPTS, description="From more, a seeded sample is taken")


class ABSteerSettings(_SweepSettings):
    """Scoring by logits generates nothing, so it can afford more questions."""

    max_prompts: int = Field(default=200, ge=LEAST_PROMPTS, description="From more, a seeded sample is taken")


class PersonaSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    samples: int = Field(default=1, ge=1, description="Pairs of replies for each instruction and question")
    temperature: float = Field(default=1.0, ge=0, description="0 is greedy")
    max_new_tokens: int = Field(default=64, ge=1, description="The length of a reply")
    least_pairs: int = Field(default=10, ge=2, description="With fewer pairs kept, the trait did not load")
    seed: int = 0
