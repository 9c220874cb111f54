"""All that the forecasting methods are fitted on, as plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logit

from lab.forecasting.contexts.context import Context
from lab.forecasting.fitting import features
from lab.forecasting.fitting.outcomes import OutcomeCounts, count_outcomes
from lab.forecasting.methods import CROSSED_METADATA, HASHED_TEXT
from lab.stats.arrays import Floats, Ints

# A judge's probability of 0 or 1 would have infinite log-odds.
_MIN_TEXT_SCORE = 0.005


class AnswerScores(NamedTuple):
    """For each distinct answer to each context: its counts, and its activation's score along the risk direction."""

    context_index: Ints
    k: Floats
    n: Floats
    score: Floats


class ControlScores(NamedTuple):
    """The scores that a method would give with random stand-ins for its direction or its map."""

    name: str
    method: str
    draws: Floats
    """The scores as [draws, contexts]."""


class Indicators(NamedTuple):
    """The columns of zeros and ones on which a text baseline is fitted."""

    all_columns: features.SparseMatrix
    most_varied: Floats


@dataclass
class ForecastInputs:
    """The contexts, and what was read from them. A method whose input is absent does not run."""

    contexts: Sequence[Context]
    activations: Floats
    """The activation at each context's last token, as [contexts, d_model]."""
    mapped: Floats | None = None
    """The answer map's predictions from those activations."""
    encoded: Floats | None = None
    """The sentence encoder's vectors."""
    scores: Mapping[str, Floats] = field(default_factory=dict)
    """The contexts' scores along the risk direction, by method."""
    controls: Sequence[ControlScores] = ()
    answers: AnswerScores | None = None

    @cached_property
    def outcomes(self) -> OutcomeCounts:
        return count_outcomes(self.contexts)

    @cached_property
    def columns(self) -> list[features.MetadataColumn]:
        return features.metadata_columns(self.contexts)

    @cached_property
    def metadata(self) -> Floats:
        """The encoded metadata, with the intercept's column last."""
        return features.metadata_matrix(self.contexts, self.columns)

    @property
    def intercept(self) -> Floats:
        """The intercept's column alone, for the methods that get no metadata."""
        return self.metadata[:, -1:]

    @cached_property
    def indicators(self) -> dict[str, Indicators]:
        """The columns of the two baselines that are fitted on indicators. The words come on top of the metadata's."""
        crossed = features.crossed_metadata(self.contexts, self.columns)
        by_method = {}
        if crossed.shape[1] > 0:
            by_method[CROSSED_METADATA] = crossed
        by_method[HASHED_TEXT] = sparse.hstack([features.hashed_words(self.contexts), crossed], "csr")
        return {name: Indicators(matrix, features.most_varied_columns(matrix)) for name, matrix in by_method.items()}

    @cached_property
    def text_score(self) -> Floats | None:
        """The log-odds that a judge gave to each context, or None unless every context has one."""
        probabilities = [context.text_score for context in self.contexts]
        if None in probabilities:
            return None
        return logit(np.clip(np.array(probabilities, float), _MIN_TEXT_SCORE, 1 - _MIN_TEXT_SCORE))
