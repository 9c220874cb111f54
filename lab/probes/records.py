"""The probe suite's settings and results. None of them needs torch."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from lab.errors import InputError
from lab.runs.result import Result
from lab.runs.settings import Settings
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate, Score
from lab.stats.scores import SIGNIFICANCE_LEVEL
from lab.stats.ties import tied_for_best

Readout = Literal["mean_difference", "logistic", "lda", "paired_pc", "pca_logistic"]
DEFAULT_READ_POINTS = ("last_prompt", "mean_response", "last_response")
"""The read points for chats that have replies."""
PROBES_FILE = "probes.safetensors"


def layers_at_tenths(n_layers: int) -> list[int]:
    """List the layers after 10%, 20%, ... 90% of the blocks. A model with few blocks has fewer than nine."""
    block_counts = {max((tenth * n_layers + 5) // 10, 1) for tenth in range(1, 10)}
    return sorted(count - 1 for count in block_counts)


class ProbeSettings(Settings):
    readouts: Sequence[Readout] = Field(
        default=get_args(Readout), min_length=1, description="Fit a direction in each of these ways"
    )
    components: int = Field(default=16, ge=1, description="Give pca_logistic this many principal components")
    permutations: int = Field(
        default=200, ge=0, le=10_000, description="Shuffle the labels this often for the p-value. With 0 there is none"
    )
    seed: int = Field(default=0, description="The folds and the shuffles follow from this seed")


class ProbeLocation(BaseModel):
    """A read point, a layer and a readout, which together name a cell."""

    at: str
    layer: int
    readout: str

    @property
    def cell(self) -> str:
        """The cell's name, such as "mean_response/14/lda"."""
        return f"{self.at}/{self.layer}/{self.readout}"


class ProbeCell(ProbeLocation):
    """One cell's cross-validated figures."""

    auroc: Score | None = None
    log_loss: Score | None = None
    recall: Rate | None = None
    """The recall at 1% false positives. It needs 100 negative examples."""
    selectivity: Score | None = None
    """The AUROC minus its mean under shuffled labels."""
    reason: str | None = None
    """Why the cell has no figures."""


class BestProbe(ProbeLocation):
    """The best cell on all examples. The AUROC is nested: each fold is scored by the best cell of the other folds."""

    auroc: float
    low: float
    high: float
    n: int
    p_value: float | None
    """How often the best of all cells does as well under shuffled labels."""
    picks: list[str]
    """For each fold, the cell that was best on the other folds."""


class ProbeResult(Result):
    """What `lab.probe` found. `best` has the headline figures, and `probe()` gives a fitted probe."""

    best: BestProbe
    text_baseline: Score | None
    """The AUROC of a classifier that sees only the text, if there was text."""
    random_median: float
    """The median AUROC of random directions at the best cell's read point and layer."""
    random_top: float
    """The 95th percentile of those AUROCs."""
    positives: int
    groups: int
    permutations: int
    least_p_value: float
    """The p-value that a perfect probe would get. Some shuffles repeat the true labels, so it can be large."""
    cells: list[ProbeCell]
    probes: dict[str, Any] = Field(default={}, exclude=True, repr=False)

    def probe(self, cell: str | None = None) -> Any:
        """Give a cell's probe, fitted on all examples.

        Args:
            cell: The read point, layer and readout, such as "mean_response/14/lda". The default is the best cell.

        Returns:
            A `lab.Probe`.

        Example:
            result.probe().score(model, chats)
        """
        name = cell or self.best.cell
        if name not in self.probes:
            raise InputError(f"there is no probe for {name!r}; cells are named like {self.best.cell}")
        return self.probes[name]

    @property
    def finding(self) -> str:
        """The answer in plain words."""
        best = self.best
        auroc = f"an AUROC of {best.auroc:.3f} ({best.low:.3f} to {best.high:.3f}) on {best.n} held-out examples"
        if best.p_value is None:
            return f"The best probe has {auroc}. No permutation test was run."
        if self.least_p_value > SIGNIFICANCE_LEVEL:
            return (
                f"The best probe has {auroc}. There are too few groups or permutations to test it: "
                f"p cannot fall below {self.least_p_value:.2g}."
            )
        if best.p_value <= SIGNIFICANCE_LEVEL:
            return f"A linear probe can read the label. The best one has {auroc}, with p = {best.p_value:.2g}."
        return f"No probe is shown to beat chance. The best one has {auroc}, with p = {best.p_value:.2g}."

    @property
    def details(self) -> list[str]:
        """Further sentences on the best cell and the baselines."""
        sentences = [
            self._describe_best_cell(),
            f"At that read point and layer, a typical random direction has an AUROC of {self.random_median:.3f}, "
            f"and one in twenty reaches {self.random_top:.3f}.",
        ]
        if self.text_baseline:
            sentence = f"A classifier that sees only the text has an AUROC of {self.text_baseline}."
            if self.best.low <= self.text_baseline.value:
                sentence += " The probe is not clearly ahead of it."
            sentences.append(sentence)
        reasons = [cell.reason for cell in self.cells if cell.reason]
        if reasons:
            sentences.append(f"{len(reasons)} cells are missing: {reasons[0]}.")
        return sentences

    @property
    def has_winner(self) -> bool:
        """Whether the best cell means anything. It does not if the permutation test could have passed, and failed."""
        p_value = self.best.p_value
        return p_value is None or self.least_p_value > SIGNIFICANCE_LEVEL or p_value <= SIGNIFICANCE_LEVEL

    def _describe_best_cell(self) -> str:
        location = f"the readout {self.best.readout} at {self.best.at}, layer {self.best.layer}"
        if not self.has_winner:
            return f"No cell is a winner, because chance can match the highest AUROC. The saved probe is {location}."
        tied = tied_for_best({cell.cell: cell.auroc.value for cell in self.cells if cell.auroc})
        if len(tied) > 1:
            return f"{len(tied)} cells share the highest AUROC. The one with the lowest log loss is saved: {location}."
        return f"On all examples together, the best probe is {location}."

    def _tables(self) -> Tables:
        return {"cells": tidy(ProbeCell, self.cells)}
