"""The settings of `lab weights`."""

from pydantic import BaseModel, Field

from lab.diffing.weights.changes import MOST_VECTORS
from lab.diffing.weights.comparison import TOP

MOST_CHANGES = 100


class WeightsSettings(BaseModel):
    top: int = Field(
        TOP, ge=1, le=MOST_VECTORS, description=f"Singular vectors a tensor between which angles are taken; {TOP}"
    )
    read: bool = False
    seed: int = 0
