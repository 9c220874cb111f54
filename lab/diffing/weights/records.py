"""The `result.json` of `lab weights`."""

from typing import ClassVar, Literal

from pydantic import BaseModel

from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.rates import Rate
from lab.stats.scores import Score
from lab.steering.lens_results import Lens


class Tensor(BaseModel):
    change: str
    tensor: str
    layer: int | None
    module: str
    norm: float
    top_value: float
    stable_rank: float
    effective_rank: float | None
    """The exponential of the spectrum's entropy. Missing where only the top of a large dense spectrum was computed."""


class Pair(BaseModel):
    """Overlaps and first cosines are means over the `matrices` that both change."""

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
    """What `input_leading_overlap` would be with the same A factors, if each gradient were rotated at random."""
    # Runs of version 0.1.0 lack the fields below.
    input_leading_overlap: float | None = None
    """The input overlap, with a LoRA of rank `top` or less cut to the leading half of its vectors."""
    overlap: float | None = None
    """The overlap on the side that training alone sets, which is the output side of a linear layer's LoRA."""
    overlap_chance: float | None = None


class Alignment(BaseModel):
    """How much of a known direction lies in the top output vectors of one tensor of its layer."""

    change: str
    direction: str
    tensor: str
    first_cosine: float
    share: float
    chance: float


class VectorLens(BaseModel):
    tensor: str
    index: int
    value: float
    lens: Lens


class Alarm(BaseModel):
    """Where a chat leaves the range of ordinary ones the furthest."""

    flagged: bool
    excess: float
    """In cosine. Negative inside the range."""
    token: str
    position: int
    tensor: str
    index: int
    reply: str


class Watched(Alarm):
    prompt: str


class Detection(BaseModel):
    margin: float
    false_alarms: Rate
    flagged: Rate | None = None
    auroc: Score | None = None
    """Of the given prompts against the held-out ordinary ones."""


class Monitored(BaseModel):
    file: str
    directions: int
    chats: int
    calibrated: Detection
    published: Detection
    random: Detection
    """As many random directions, calibrated alike."""
    watched: list[Watched]


class Steered(BaseModel):
    prompt: str
    condition: str
    text: str


class ActivationDifference(BaseModel):
    layer: int
    file: str
    size: Score
    """The difference's length over the base residual's, after the first position."""
    by_position: list[Lens]
    steered: list[Steered]


class Reading(BaseModel):
    lenses: list[VectorLens]
    monitor: Monitored | None
    monitor_reason: str | None = None
    activation_difference: ActivationDifference | None
    activation_difference_reason: str | None = None


class Changed(BaseModel):
    label: str
    path: str
    kind: Literal["adapter", "checkpoint"]
    sha256: str
    tensors: int
    by_layer: dict[int, float]
    by_module: dict[str, float]
    largest: list[Tensor]
    spectrum: list[float]
    """Each tensor's first singular values over its largest, as a mean weighted by the squared norms."""
    reading: Reading | None = None


class WeightsResult(Result):
    norm: list[float]
    cosine: list[list[float | None]]
    """Missing beside a change of norm 0."""
    changes: list[Changed]
    pairs: list[Pair]
    alignments: list[Alignment]
    base: str | None
    notes: list[str]

    _FILES: ClassVar = {"tensors": ("change", "tensor", "module")}

    def _tables(self) -> Tables:
        return {
            "tensors": self._from_file("tensors"),
            "pairs": tidy(Pair, self.pairs),
            "alignments": tidy(Alignment, self.alignments),
        }
