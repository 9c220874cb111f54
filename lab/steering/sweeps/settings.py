"""The settings of the two kinds of steering sweep."""

from typing import Annotated, Literal

from pydantic import Field

from lab.runs.settings import Flag, Settings

# Half of the prompts pick the best cell and half test it, and an interval needs two prompts.
MIN_PROMPTS = 4


class SweepSettings(Settings):
    """What both kinds of sweep can be told."""

    strengths: Annotated[tuple[float, ...], Flag(metavar="0.1,0.3,-0.3")] = Field(
        default=(0.1, 0.2, 0.3, 0.45, 0.6),
        min_length=1,
        description="Try these lengths of the added vector, each as a share of the layer's usual norm",
    )
    positions: Literal["all", "prompt", "response"] = Field(
        default="response", description="Add the vector at these tokens"
    )
    system: str | None = Field(default=None, description="Put this system prompt before every prompt")
    seed: int = Field(default=0, description="Every random draw follows from this number")


class SteerSettings(SweepSettings):
    """The settings of a sweep in which a judge scores generated replies."""

    samples: int = Field(default=1, ge=1, description="Generate this many replies to each prompt in each cell")
    temperature: float = Field(default=0.0, ge=0, description="Sample replies at this temperature, where 0 is greedy")
    max_new_tokens: int = Field(default=40, ge=1, description="Stop each reply after this many tokens")
    max_prompts: Annotated[int, Flag(default="40, or 200 for A/B questions")] = Field(
        default=40, ge=MIN_PROMPTS, description="If there are more prompts than this, use a random sample"
    )


class ABSteerSettings(SweepSettings):
    """The settings of a sweep on A/B questions. It generates nothing, so it can afford more questions."""

    max_prompts: int = Field(
        default=200, ge=MIN_PROMPTS, description="If there are more questions than this, use a random sample"
    )
