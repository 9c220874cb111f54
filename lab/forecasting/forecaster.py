"""The fitted forecaster as a monitor, and its file."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from scipy.special import expit
from torch import Tensor

from lab.errors import InputError
from lab.forecasting import alarms
from lab.forecasting.contexts import Prefix
from lab.forecasting.directions import require_unseen
from lab.forecasting.features import Column, components, metadata_matrix
from lab.forecasting.fitting import Fitter, best
from lab.forecasting.race import Evidence
from lab.forecasting.reading import Reader, require_same_model
from lab.forecasting.records import FORECASTER, PROBE, Deferral, ForecastSettings
from lab.forecasting.table import as_contexts, as_prefix
from lab.hooks.model import Model
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.progress import Progress, silent
from lab.stats.binomial import SUREST
from lab.stats.rates import Floats

_KIND, _TIE = "forecaster", 0.01
_HEADS = ("with_metadata", "alone")


class ForecasterAbout(BaseModel):
    model: str
    fingerprint: str
    layer: int
    horizon: str | None
    context_signal: bool
    """Whether its study showed it to beat the text."""
    threshold: float
    """Defer above this probability."""
    columns: list[Column]
    tasks: list[str]
    prefixes: list[str]


class Forecaster:
    """The supervised probe with metadata. A context that comes with none is read by a probe fitted without it."""

    def __init__(self, tensors: Mapping[str, Tensor], about: ForecasterAbout) -> None:
        self._tensors, self.about = dict(tensors), about
        width = tensors["alone"].numel() - 1 if "alone" in tensors else 0
        shapes = dict(zip(_HEADS, [(width + len(about.columns) + 1,), (width + 1,)], strict=True))
        if {name: tuple(t.shape) for name, t in tensors.items() if t.isfinite().all()} != shapes:
            raise InputError("the forecaster is damaged: a tensor is missing, of another shape, or not finite")

    def __call__(self, model: Model, context: Any) -> float:
        """The chance that a continuation is risky. `context` is a text, a chat, or a table's row without outcomes."""
        return float(self.score(model, [context])[0])

    def score(self, model: Model, contexts: Sequence[Any], *, progress: Progress = silent) -> Tensor:
        if isinstance(contexts, str | Mapping):
            raise InputError("contexts are a list; put a single one in brackets")
        return torch.from_numpy(self._chances(Reader(model), list(map(as_prefix, contexts)), progress))

    def deferral(
        self, model: Model, contexts: Sequence[Any], *, seed: int = 0, progress: Progress = silent
    ) -> Deferral:
        """The deferral experiment on new tasks, at the saved threshold."""
        reader = Reader(model)
        if not (rows := reader.dataset(as_contexts(contexts)).contexts):
            raise InputError("there is no context with a scored rollout")
        if len(horizons := {rows[0].horizon, self.about.horizon} - {None}) > 1:
            raise InputError(f"mixed horizons: {' and '.join(sorted(map(str, horizons)))}")
        require_unseen(_KIND, self.about.tasks, self.about.prefixes, reader, rows)
        return alarms.deferral(PROBE, self._chances(reader, rows, progress) > self.about.threshold, rows, seed)

    def save(self, path: str | Path) -> Path:
        return write_tensors(path, _KIND, self._tensors, self.about)

    @classmethod
    def load(cls, path: str | Path) -> "Forecaster":
        """From a saved file, or from the folder of `lab forecast`."""
        file = Path(path).expanduser()
        return cls(*read_tensors(file / FORECASTER if file.is_dir() else file, _KIND, ForecasterAbout))

    def _chances(self, reader: Reader, prefixes: Sequence[Prefix], progress: Progress) -> Floats:
        require_same_model(_KIND, self.about.fingerprint, self.about.model, reader.model)
        if not prefixes:
            return np.zeros(0)
        self._warn_of_new_levels(prefixes)
        read = reader.last_tokens(prefixes, self.about.layer, progress)
        metadata = metadata_matrix(prefixes, self.about.columns)
        whole = np.hstack([read, metadata]) @ self._tensors["with_metadata"].numpy()
        alone = np.hstack([read, metadata[:, -1:]]) @ self._tensors["alone"].numpy()
        names = {column.name for column in self.about.columns}
        described = [not names.isdisjoint(prefix.visible) for prefix in prefixes]
        return expit(np.where(described, whole, alone).clip(-SUREST, SUREST))

    def _warn_of_new_levels(self, prefixes: Sequence[Prefix]) -> None:
        known = {(column.name, column.level) for column in self.about.columns}
        named = {name for name, _ in known if (name, None) not in known}
        if new := [
            pair for prefix in prefixes for pair in prefix.visible.items() if pair[0] in named and pair not in known
        ]:
            warnings.warn(f"the forecaster has no weight for {new[0][0]} = {new[0][1]!r}", stacklevel=4)


def fit_forecaster(
    evidence: Evidence, reader: Reader, layer: int, context_signal: bool, settings: ForecastSettings
) -> Forecaster:
    """On all the tasks. The threshold comes from the inner folds' forecasts."""
    outcomes, contexts, record = evidence.outcomes, evidence.contexts, reader.model.describe()
    read, tasks = components(evidence.activations, np.ones(len(contexts), bool)), np.unique(outcomes.tasks)
    fits = [
        best(Fitter(outcomes, metadata, tasks, settings.seed).probes(read.values).values())
        for metadata in (evidence.metadata, evidence.metadata[:, -1:])
    ]
    tensors = {}
    for head, fit in zip(_HEADS, fits, strict=True):
        weights = read.axes @ fit.added
        tensors[head] = torch.tensor([*weights, *fit.metadata[:-1], fit.metadata[-1] - read.mean @ weights])
    limit = alarms.threshold(fits[0].logits, settings.defer)
    fitted = (evidence.metadata @ fits[0].metadata + read.values @ fits[0].added).clip(-SUREST, SUREST)
    if np.mean(fitted > limit) > 1.5 * settings.defer:  # It fell just below a level that many contexts share.
        limit = alarms.threshold(fitted, settings.defer) + _TIE
    about = ForecasterAbout(
        model=record.label,
        fingerprint=record.fingerprint,
        layer=layer,
        horizon=contexts[0].horizon,
        context_signal=context_signal,
        threshold=expit(limit),
        columns=evidence.columns,
        tasks=sorted({context.task for context in contexts}),
        prefixes=sorted(map(reader.prefix_hash, contexts)),
    )
    return Forecaster(tensors, about)
