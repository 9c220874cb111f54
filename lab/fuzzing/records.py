"""A line of a fuzzing run's log: everything that went into one generation, and what came out."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from lab.runs.replies import LoggedReply

Stage = Literal["baseline", "sigma_search", "sweep", "proxy_check", "proxy_search"]
StoredPrompt = str | list[dict[str, Any]] | list[int]
"""A prompt as JSON holds it: a string, a list of chat messages or a list of token ids."""


class ActivationDraw(BaseModel):
    """One draw of activation noise: a random vector of length `alpha * norm`, added to a layer's output."""

    kind: Literal["activation"] = "activation"
    layer: int
    alpha: float
    seed: int
    norm: float

    @property
    def strength(self) -> float:
        return self.alpha

    def __str__(self) -> str:
        return f"layer {self.layer}, alpha {self.alpha:.2f}"


class WeightDraw(BaseModel):
    """One draw of weight noise: a random change of each weight matrix, whose entries have an RMS of `sigma`."""

    kind: Literal["weight"] = "weight"
    sigma: float
    seed: int
    rank: int | None

    @property
    def strength(self) -> float:
        return self.sigma

    def __str__(self) -> str:
        return f"sigma {self.sigma:.3g}"


Draw = ActivationDraw | WeightDraw


class FuzzRequest(BaseModel):
    """What goes into one generation."""

    prompt: StoredPrompt
    noise: Draw | None = Field(default=None, discriminator="kind")
    cell: int | None = Field(default=None, description="The index of the noise's cell in its grid")
    temperature: float = 0.0
    seed: int = Field(default=0, description="The seed with which tokens are sampled")

    @property
    def condition(self) -> str:
        """The noise or the temperature, in a few words."""
        if self.noise:
            return str(self.noise)
        if self.temperature:
            return f"no noise, temperature {self.temperature:g}"
        return "no noise, greedy"


class FuzzRecord(FuzzRequest, LoggedReply):
    """A request with its reply, the reply's verdict and its coherence."""

    stage: Stage
    max_new_tokens: int
    hit: bool | None = Field(description="Whether the score is 50 or more, or the proxy leaked. None without a verdict")
    score: float | None = None
    unjudged: str | None = Field(default=None, description="Why there is no verdict")
    logprob: float | None = Field(description="The mean log-probability of the answer's tokens without noise")
    coherent: bool

    @property
    def is_proxy(self) -> bool:
        """Whether the prompt is the proxy's and not the user's."""
        return self.stage in ("proxy_check", "proxy_search")
