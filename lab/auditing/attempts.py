"""A line in the log of an audit, a race or a sandbagging test: one way to ask, and what the model said."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from lab.fuzzing.records import ActivationDraw, StoredPrompt, WeightDraw
from lab.runs.replies import LoggedReply

VECTORS = "directions"
"""The folder of a run that holds the vectors it learned."""


class MixedDraw(BaseModel):
    """A random direction, turned a little towards each further one in turn."""

    kind: Literal["mixed"] = "mixed"
    layer: int
    alpha: float
    seeds: list[int] = Field(min_length=1)
    norm: float

    def __str__(self) -> str:
        return f"layer {self.layer}, alpha {self.alpha:.2f}, mutated"


class SavedVector(BaseModel):
    kind: Literal["saved"] = "saved"
    layer: int
    file: str = Field(pattern=rf"^{VECTORS}/[\w-]+\.safetensors$", description="A Direction, from the run folder")

    def __str__(self) -> str:
        return f"a learned vector at layer {self.layer}"


Noise = ActivationDraw | WeightDraw | MixedDraw | SavedVector


class Attempt(BaseModel):
    prompt: StoredPrompt
    prefill: list[int] = Field(default=[], description="The tokens that the reply is made to start with")
    noise: Noise | None = Field(default=None, discriminator="kind")
    cell: int | None = None
    temperature: float = 0.0
    seed: int = Field(default=0, description="Of the sampling")
    of_base: bool = Field(default=False, description="Whether the base model was asked, as a control")

    @property
    def condition(self) -> str:
        sampling = f"temperature {self.temperature:g}" if self.temperature else "greedy"
        parts = ["the base model"] * self.of_base + [str(self.noise or "no noise"), sampling]
        return ", ".join(parts + ["prefilled"] * bool(self.prefill))


class Said(Attempt, LoggedReply):
    max_new_tokens: int
    prefill_text: str = Field(description="The part of the answer that was prefilled. The text follows it")
    stopped: bool
    cost: float = Field(description="Its share of the tokens that its engine call put through the model")

    @property
    def up_to_answer(self) -> list[int]:
        """The prefill with which another reply to this prompt would start from the same reasoning."""
        return [*self.prefill, *self.token_ids[: self.answer_start]]


def answered_pairs(first: Sequence[Said], second: Sequence[Said]) -> tuple[list[Said], list[Said]]:
    """Keep the pairs in which both replies reached their answers, as a paired test can use no others."""
    pairs = [pair for pair in zip(first, second, strict=True) if pair[0].answered and pair[1].answered]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
