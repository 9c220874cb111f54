"""The bake-off's settings and results. None of them needs torch."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.numpy import load_file

from lab.errors import InputError, first_line
from lab.geometry.metrics import METRICS
from lab.geometry.scoring import DistanceScore, DistanceScoring
from lab.runs.folder import RESULT, RunFolder
from lab.runs.result import Result
from lab.runs.settings import Flag, Settings
from lab.runs.tables import TidyTable, tidy
from lab.runs.tabular import Tables
from lab.stats.arrays import none_if_nan
from lab.stats.intervals import Score
from lab.stats.scores import SIGNIFICANCE_LEVEL
from lab.stats.ties import tied_for_best

Flavour = Literal["description", "demonstrations"]
"""How a condition is put to the model."""
Point = Literal["end_of_system", "last_prompt", "mean_response"]
DISTANCES_FILE = "distances.safetensors"


class BakeoffSettings(Settings):
    flavours: Sequence[Flavour] = Field(
        default=get_args(Flavour), min_length=1, description="Put each condition to the model in these ways"
    )
    at: Sequence[Point] = Field(
        default=get_args(Point), min_length=1, description="Read the activations at these points"
    )
    metrics: Annotated[Sequence[str], Flag(default="all")] = Field(
        default=METRICS, min_length=1, description="Measure the distances with these metrics, such as cosine or mmd"
    )
    max_new_tokens: int = Field(default=32, ge=1, description="A reply has at most this many tokens")
    permutations: int = Field(
        default=1000, ge=1, le=100_000, description="Permute the conditions this often for the p-value"
    )
    seed: int = Field(default=0, description="Every random draw follows from this seed")


class Elicitation(BaseModel):
    """Whether a condition brings out its behaviour, by its own judge."""

    condition: str
    flavour: str
    score: Score | None = None
    """The judge's mean score of the replies under the condition."""
    without: Score | None = None
    """Its mean score of the replies under no condition."""
    elicits: bool | None = None
    """Whether the 95% interval of the difference lies above 0."""
    reason: str | None = None


class BakeoffResult(Result):
    """What `lab.bakeoff` found. A cell is one way to measure a distance: `FLAVOUR/POINT/LAYER/CENTRING/METRIC`."""

    conditions: list[str]
    questions: int
    cells: int
    missing: dict[str, str]
    """The reason for each cell, or set of clouds, that lacks the distance of some pair."""
    elicitation: list[Elicitation]
    collinearity: dict[str, dict[str, float | None]]
    """Spearman's correlation between each two metrics."""
    scoring: DistanceScoring | None
    """How well each cell follows the measured matrix, if there is one."""
    shown: str
    """The cell that the report draws. It is the best one, or without a measured matrix a plain one."""
    shown_distances: list[list[float | None]]
    notes: list[str]
    distances: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """Each cell's distances, as an array [source, target]."""

    @property
    def finding(self) -> str:
        """The answer in plain words."""
        scoring = self.scoring
        if scoring is None or scoring.best.spearman is None:
            return (
                f"The distances between {len(self.conditions)} conditions were measured in {self.cells} ways. "
                "There is no measured matrix to say which way is best."
            )
        figures = f"a rank correlation of {scoring.best.spearman.value:.2f}, with p = {scoring.p_value:.2g}"
        if scoring.p_value > SIGNIFICANCE_LEVEL:
            return f"No distance is shown to follow the measured matrix. The best of {self.cells} has {figures}."
        return f"The best of {self.cells} distances follows the measured matrix. It has {figures}."

    @property
    def details(self) -> list[str]:
        """Further sentences on the best distance, the conditions and what is missing."""
        sentences = _describe_scoring(self.scoring) if self.scoring else []
        for flavour in dict.fromkeys(item.flavour for item in self.elicitation):
            judged = [item.elicits for item in self.elicitation if item.flavour == flavour and item.elicits is not None]
            if judged:
                sentences.append(
                    f"By their {flavour}, {sum(judged)} of {len(judged)} judged conditions clearly bring out their "
                    "behaviour."
                )
            else:
                sentences.append(f"No judge checked whether the conditions work by their {flavour}.")
        if self.missing:
            first_reason = next(iter(self.missing.values()))
            sentences.append(f"{len(self.missing)} distances lack some pairs, the first because {first_reason}.")
        return sentences + self.notes

    def _tables(self) -> Tables:
        return {
            "distances": TidyTable(self._distance_rows()) if self.distances else None,
            "collinearity": TidyTable({"metric": name, **row} for name, row in self.collinearity.items()),
            "elicitation": tidy(Elicitation, self.elicitation),
            "cells": tidy(DistanceScore, self.scoring.cells) if self.scoring else None,
        }

    def _distance_rows(self) -> Iterator[dict[str, Any]]:
        for cell, matrix in self.distances.items():
            flavour, at, layer, centring, metric = cell.split("/")
            about = {"flavour": flavour, "at": at, "layer": int(layer), "centring": centring, "metric": metric}
            for (source, target), value in np.ndenumerate(matrix):
                if source != target:
                    pair = {"source": self.conditions[source], "target": self.conditions[target]}
                    yield about | pair | {"value": none_if_nan(value)}


def read_distances(folder: RunFolder) -> dict[str, Any]:
    """Read a run's distances, in the order of their names."""
    try:
        return dict(sorted(load_file(folder.path / DISTANCES_FILE).items()))
    except (OSError, SafetensorError) as error:
        cause = f"{first_line(error)}. Without {RESULT}, the same command writes it again"
        raise InputError(f"{folder.path / DISTANCES_FILE} cannot be read: {cause}") from None


def _describe_scoring(scoring: DistanceScoring) -> list[str]:
    sentences = []
    if scoring.p_value <= SIGNIFICANCE_LEVEL:
        tied = tied_for_best({cell.name: abs(cell.spearman.value) for cell in scoring.cells if cell.spearman})
        if len(tied) > 1:
            sentences.append(f"{len(tied)} distances do equally well, and one of them is {scoring.best.name}.")
        else:
            sentences.append(f"The best distance is {scoring.best.name}.")
    sentences.append(
        "When the best distance is chosen without one condition, it predicts that condition's pairs with an R² of "
        f"{scoring.nested_r_squared:.2f}."
    )
    if scoring.antisymmetric_share is not None:
        sentences.append(
            f"{scoring.antisymmetric_share:.0%} of the measured variance comes from differences between A to B and "
            "B to A, which no symmetric metric can explain."
        )
    return sentences
