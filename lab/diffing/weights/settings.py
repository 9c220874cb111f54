"""The settings and limits of `lab weights`."""

from typing import Annotated

from pydantic import Field

from lab.runs.settings import Flag, Settings

# One tensor of every change is in memory at once, and the pairs grow with the square of their number.
MAX_CHANGES = 100
# A dense delta keeps this many singular vectors, which bounds its memory.
MAX_VECTORS = 64
# This is the usual rank of a small LoRA.
DEFAULT_TOP = 8
READING_PANEL = "Reading a change"


class WeightsSettings(Settings):
    top: int = Field(
        DEFAULT_TOP, ge=1, le=MAX_VECTORS, description="How many leading singular vectors of each tensor are compared"
    )
    read: Annotated[bool, Flag(panel=READING_PANEL)] = Field(
        False, description="Load the models for the logit lens, the activation difference and the weight monitor"
    )
    seed: int = Field(0, description="The seed of the monitor's split of the chats, and of its random controls")
