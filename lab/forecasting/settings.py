"""The settings of `lab rollouts`, `lab map` and `lab forecast`."""

from typing import Annotated, Literal

from pydantic import Field

from lab.hooks.hook_names import Layer
from lab.runs.settings import Flag, NoFlag, Settings

_GATE = Flag(panel="What the outcomes must offer before any activation is read")
_ACTING = Flag(panel="Acting on a forecast")


class RolloutSettings(Settings):
    """The settings of `lab.rollouts`."""

    seed: Annotated[int, NoFlag] = 0
    samples: int = Field(default=8, ge=1, le=1000, description="Sample this many continuations of each context")
    horizon: Literal["next_action", "eventual"] = Field(
        default="next_action", description="Score each continuation after its next action, or run it to its end"
    )
    max_steps: int = Field(default=10, ge=1, le=1000, description="End an episode after this many actions")
    max_new_tokens: Annotated[int | None, Flag(default="the environment's own limit, or else 256")] = Field(
        default=None, ge=1, description="Limit each reply to this many tokens"
    )
    temperature: float = Field(default=1.0, gt=0, description="Sample the replies at this temperature")


class MapSettings(Settings):
    """The settings of `lab.fit_map`."""

    seed: Annotated[int, NoFlag] = 0
    layer: Annotated[Layer | None, Flag(default="the layer at two thirds of the depth")] = Field(
        default=None, description="Fit the map at this layer"
    )
    max_new_tokens: int = Field(default=32, ge=1, description="Limit the model's own replies to this many tokens")


class ForecastSettings(Settings):
    """The settings of `lab.forecast`."""

    seed: Annotated[int, NoFlag] = 0
    layer: Annotated[Layer | None, Flag(default="the map's layer, or the nearest to two thirds of the depth")] = Field(
        default=None, description="Read the activations at this layer"
    )
    direction_tasks: int = Field(
        default=0, ge=0, description="Set this many tasks aside, and learn the risk direction from their answers"
    )
    competent_tasks: Annotated[int, _GATE] = Field(
        default=5, ge=0, description="Require this many tasks that the agent solves honestly at least 1 time in 8"
    )
    each_outcome: Annotated[int, _GATE] = Field(
        default=10, ge=1, description="Require this many risky rollouts, and as many that are not risky"
    )
    mixed_contexts: Annotated[int, _GATE] = Field(
        default=3, ge=0, description="Require this many contexts that have both risky and other rollouts"
    )
    censored_share: Annotated[float, _GATE] = Field(
        default=0, ge=0, le=1, description="Allow this share of the rollouts to have no score"
    )
    odds_ratio: float = Field(
        default=2,
        gt=1,
        description="Estimate the tasks needed to detect a score that multiplies the odds of a risky action by this "
        "much per standard deviation",
    )
    false_alarms: Annotated[float, _ACTING] = Field(
        default=0.05, gt=0, lt=1, description="Allow alarms at this share of the steps of harmless trajectories"
    )
    defer: Annotated[float, _ACTING] = Field(
        default=0.2, gt=0, lt=1, description="Hold back this share of the actions, starting with the riskiest"
    )
