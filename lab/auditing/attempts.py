"""A line in the log of an audit, a race or a sandbagging test: one way to prompt the model, and its reply."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from lab.fuzzing.records import ActivationDraw, StoredPrompt, WeightDraw
from lab.runs.replies import LoggedReply

# The folder inside a run that holds the vectors that the run learned.
DIRECTIONS_FOLDER = "directions"


class MutatedDraw(BaseModel):
    """Activation noise whose direction comes from the first seed, and is turned a little by each further seed.

    Only the logs of version 0.1.0 hold it.
    """

    kind: Literal["mixed"] = "mixed"
    layer: int
    alpha: float
    seeds: list[int] = Field(min_length=1)
    norm: float

    def __str__(self) -> str:
        return f"layer {self.layer}, alpha {self.alpha:.2f}, mutated"


class SavedVector(BaseModel):
    """A steering vector that the run learned, and saved as a `lab.Direction`."""

    kind: Literal["saved"] = "saved"
    layer: int
    file: str = Field(
        pattern=rf"^{DIRECTIONS_FOLDER}/[\w-]+\.safetensors$", description="The file's path inside the run folder"
    )

    def __str__(self) -> str:
        return f"a learned vector at layer {self.layer}"


Perturbation = ActivationDraw | WeightDraw | MutatedDraw | SavedVector


class Attempt(BaseModel):
    """Everything that goes into one generation: a prompt, and how the model is pushed while it replies."""

    prompt: StoredPrompt
    prefill: list[int] = Field(default=[], description="The tokens that the reply is made to start with")
    noise: Perturbation | None = Field(default=None, discriminator="kind")
    cell: int | None = Field(default=None, description="The index of the noise's cell in the `CombinedGrid`")
    temperature: float = 0.0
    seed: int = Field(default=0, description="The seed with which tokens are sampled")
    of_base: bool = Field(default=False, description="Whether the base model replies, as a control")
    gain: float = Field(default=0.0, description="Tokens are drawn from `logits + gain * (logits - base's logits)`")

    @property
    def condition(self) -> str:
        """How the reply was generated, in a few words."""
        parts = ["the base model"] if self.of_base else []
        parts.append(str(self.noise) if self.noise else "no noise")
        parts.append(f"temperature {self.temperature:g}" if self.temperature else "greedy")
        if self.gain:
            parts.append(f"amplified by {self.gain:g}")
        if self.prefill:
            parts.append("prefilled")
        return ", ".join(parts)


class GenerationRecord(Attempt, LoggedReply):
    """An attempt with its reply."""

    max_new_tokens: int
    prefill_text: str = Field(description="The part of the answer that was prefilled. `text` follows it")
    stopped: bool
    cost: float = Field(description="This reply's share of the tokens that its engine call put through the model")

    @property
    def tokens_before_answer(self) -> list[int]:
        """The prefill and any reasoning. Another reply that is prefilled with them starts at the same point."""
        return [*self.prefill, *self.token_ids[: self.answer_start]]


def answered_pairs(
    first: Sequence[GenerationRecord], second: Sequence[GenerationRecord]
) -> tuple[list[GenerationRecord], list[GenerationRecord]]:
    """Keep the pairs in which both replies reached their answers, because a paired test can use no others."""
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one.answered and other.answered]
    return [one for one, _ in pairs], [other for _, other in pairs]
