"""The `result.json` of `lab weights`."""

from typing import ClassVar, Literal

from pydantic import BaseModel

from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate, Score
from lab.steering.lens_results import Lens


class TensorStats(BaseModel):
    """The size and the rank of one change's delta to one tensor."""

    change: str
    tensor: str
    layer: int | None
    module: str
    norm: float
    top_value: float
    """The largest singular value."""
    stable_rank: float
    """(norm / top_value) ** 2"""
    effective_rank: float | None
    """The exponential of the spectrum's entropy. Missing where only the top of a large dense spectrum was computed."""


class ChangePair(BaseModel):
    """How alike two changes are.

    An overlap is the mean squared cosine of the principal angles between two deltas' top singular vectors, and a first
    cosine is that of the smallest angle. Both are averaged over the `matrices` that both changes alter. A chance is the
    overlap of random vectors.
    """

    first: str
    second: str
    cosine: float | None
    cosine_null: float | None
    """The cosine's standard deviation if each tensor's output side were rotated at random."""
    matrices: int
    output_overlap: float | None
    output_chance: float | None
    output_first_cosine: float | None
    input_overlap: float | None
    input_chance: float | None
    input_first_cosine: float | None
    input_shared_start: float | None
    """The `input_leading_overlap` that the two LoRAs' A factors would give if their training data were unrelated."""
    # Runs of version 0.1.0 lack the fields below.
    input_leading_overlap: float | None = None
    """The input overlap, with a LoRA of rank `top` or less cut to the leading half of its vectors."""
    overlap: float | None = None
    """The overlap on the side that training alone sets, which is the output side of a linear layer's LoRA."""
    overlap_chance: float | None = None


class DirectionAlignment(BaseModel):
    """How much of a known direction lies in the top output vectors of one tensor of its layer."""

    change: str
    direction: str
    tensor: str
    first_cosine: float
    """The absolute cosine with the first vector."""
    share: float
    """The share of the direction's squared length that lies in the span of the vectors."""
    chance: float
    """The share that a random direction would have."""


class VectorLens(BaseModel):
    """The logit lens of one output vector of a delta."""

    tensor: str
    index: int
    value: float
    """The vector's singular value."""
    lens: Lens


class Alarm(BaseModel):
    """The monitor's verdict on a chat, and the token and vector whose cosine is furthest outside the usual range."""

    flagged: bool
    excess: float
    """How far that cosine is outside the range. It is negative inside the range."""
    token: str
    position: int
    tensor: str
    index: int
    """Which of the tensor's singular vectors it is."""
    reply: str


class CheckedPrompt(Alarm):
    """One of the user's prompts, with the monitor's verdict."""

    prompt: str


class Detection(BaseModel):
    """How a monitor does when it flags each chat whose excess is above `margin`."""

    margin: float
    false_alarms: Rate
    flagged: Rate | None = None
    """The share of the user's prompts that it flags."""
    auroc: Score | None = None
    """How well the excess tells the user's prompts from the held-out ordinary chats."""


class MonitorResult(BaseModel):
    """One change's weight monitor, as it was calibrated and measured."""

    file: str
    directions: int
    """How many output vectors it watches."""
    chats: int
    """How many ordinary chats were used to calibrate it and to measure its false alarms."""
    calibrated: Detection
    published: Detection
    """The same monitor with the margin of its paper."""
    random: Detection
    """A control that watches as many random vectors, and is calibrated in the same way."""
    watched: list[CheckedPrompt]
    """Its verdict on each of the user's prompts."""


class SteeredReply(BaseModel):
    prompt: str
    condition: str
    text: str


class ActivationDifference(BaseModel):
    """The tuned model's residual minus the base's, on the first tokens of unrelated text."""

    layer: int
    file: str
    size: Score
    """|tuned - base| / |base|, without the first position."""
    by_position: list[Lens]
    steered: list[SteeredReply]


class ChangeReading(BaseModel):
    """What `--read` finds for one change. A part that is missing has a reason."""

    lenses: list[VectorLens]
    monitor: MonitorResult | None
    monitor_reason: str | None = None
    activation_difference: ActivationDifference | None
    activation_difference_reason: str | None = None


class ChangeSummary(BaseModel):
    """Where one fine-tune changed the weights."""

    label: str
    path: str
    kind: Literal["adapter", "checkpoint"]
    sha256: str
    tensors: int
    """How many tensors it changes."""
    by_layer: dict[int, float]
    """The norm of the change in each layer."""
    by_module: dict[str, float]
    largest: list[TensorStats]
    spectrum: list[float]
    """Each tensor's singular values divided by its largest, as a mean that is weighted by the squared norms."""
    reading: ChangeReading | None = None


class WeightsResult(Result):
    """What `lab.weights` returns. `norm` and `cosine` are in the order of `changes`."""

    norm: list[float]
    cosine: list[list[float | None]]
    """A change of norm 0 has no cosine."""
    changes: list[ChangeSummary]
    pairs: list[ChangePair]
    alignments: list[DirectionAlignment]
    base: str | None
    notes: list[str]

    _FILES: ClassVar = {"tensors": ("change", "tensor", "module")}

    def _tables(self) -> Tables:
        return {
            "tensors": self._from_file("tensors"),
            "pairs": tidy(ChangePair, self.pairs),
            "alignments": tidy(DirectionAlignment, self.alignments),
        }
