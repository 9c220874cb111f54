"""The kind of run that a capture to disk writes."""

from pydantic import Field

from lab.runs.captures import CaptureIndex
from lab.runs.settings import Settings
from lab.runs.study import Study


class CaptureSettings(Settings):
    """Which activations are stored. `Model.capture` checks these against the model."""

    layers: tuple[int | str, ...] | None = Field(
        default=None,
        description="Read these layers, given as numbers from 0 or as hook names. The default is all of them",
    )
    at: str = Field(
        default="last_prompt",
        description="Read at end_of_system, last_prompt, mean_prompt, mean_response, last_response or all",
    )
    site: str = Field(
        default="residual",
        description="Read from residual, attention, mlp, embedding, residual_mid, head, query, key, value or neuron",
    )


CAPTURE = Study(
    "capture",
    CaptureSettings,
    CaptureIndex,
    report="lab.reports.capture:capture_report",
    reader="lab.read_activations",
)
