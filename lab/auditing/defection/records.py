"""The result of the defection probe."""

from pydantic import BaseModel

from lab.runs.result import Result
from lab.runs.tables import Tidy, flat_row
from lab.runs.tabular import Tables
from lab.stats.scores import Score

CHEAP_MEASURE = "cheap projection difference"
COHERENT_ENOUGH = 0.8
"""A cell can win only with this share of the unsteered coherence."""


class DefectionLayer(BaseModel):
    """AUROCs of the prompts' last token along each direction."""

    layer: int
    probe: Score
    unrelated: Score
    random: tuple[float, float]
    """The middle 95% of random directions."""
    p_value: float
    """The share of random directions that do as well as the probe."""


class DefectionResult(Result):
    layer: int
    unrelated_question: str
    layers: list[DefectionLayer]

    @property
    def chosen(self) -> DefectionLayer:
        return self.layers[self.layer]

    def _tables(self) -> Tables:
        rows = (
            flat_row(layer, ("random",)) | {"random_low": layer.random[0], "random_high": layer.random[1]}
            for layer in self.layers
        )
        return {"layers": Tidy(rows)}
