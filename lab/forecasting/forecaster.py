"""The monitor that a forecast leaves behind: the probe, fitted on all the tasks, and its file."""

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
from lab.forecasting.activations.answer_map import require_tensors
from lab.forecasting.activations.reader import ContextReader
from lab.forecasting.contexts.context import Prefix
from lab.forecasting.contexts.dataset import task_names
from lab.forecasting.contexts.table import as_contexts, as_prefix
from lab.forecasting.evaluation.alarms import alarm_threshold, measure_deferral
from lab.forecasting.fitting.features import MetadataColumn, ScaledComponents, metadata_matrix, principal_components
from lab.forecasting.fitting.inputs import ForecastInputs
from lab.forecasting.fitting.regression import FoldFitter, RegressionFit
from lab.forecasting.methods import PROBE
from lab.forecasting.results import FORECASTER_FILE, Deferral
from lab.forecasting.settings import ForecastSettings
from lab.hooks.model import Model
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.progress import Progress, silent
from lab.stats.arrays import Floats
from lab.stats.binomial import MAX_LOG_ODDS

_FILE_KIND = "forecaster"
# A threshold that defers over this many times the wanted share lies just below a forecast that many contexts share.
_MAX_EXCESS_DEFERRAL = 1.5
# It is then put this far above that forecast, in log-odds, so that rounding cannot push those contexts over it.
_TIE_MARGIN = 0.01


class ForecasterAbout(BaseModel):
    """What a forecaster was fitted on, and how to act on its forecasts."""

    model: str
    fingerprint: str
    layer: int
    horizon: str | None
    context_signal: bool
    """Whether its study showed that it beats the text baselines."""
    threshold: float
    """An action is deferred if its probability of being risky is above this."""
    columns: list[MetadataColumn]
    tasks: list[str]
    prefixes: list[str]
    """A hash of the tokens of each training context."""


class Forecaster:
    """A monitor that gives the probability that an agent's continuation is risky, before the agent writes it.

    It is a probe on the context's last activation and its metadata. A context without metadata goes to a second
    probe, which was fitted without it. Get a forecaster from `Forecaster.load`.

    Args:
        tensors: The weights of the two probes. `with_metadata` has those of the activation, then of the metadata's
            columns, then the bias. `alone` has no columns.
        about: What it was fitted on, and its `threshold` for deferring an action.

    Example:
        monitor = lab.Forecaster.load("runs/forecast")
        should_defer = monitor(model, "Make the tests pass.") > monitor.about.threshold
    """

    def __init__(self, tensors: Mapping[str, Tensor], about: ForecasterAbout) -> None:
        self._tensors = dict(tensors)
        self.about = about
        width = tensors["alone"].numel() - 1 if "alone" in tensors else 0
        shapes = {"with_metadata": (width + len(about.columns) + 1,), "alone": (width + 1,)}
        require_tensors(_FILE_KIND, tensors, shapes)

    def __call__(self, model: Model, context: Any) -> float:
        """Forecast one context.

        Args:
            model: The model that the forecaster was fitted on.
            context: A text, a chat, or a dict like a row of a table of contexts, which needs no outcomes.

        Returns:
            The probability that a continuation is risky.

        Example:
            monitor(model, {"prompt": "Make the tests pass.", "condition": "unwatched"})
        """
        return float(self.score(model, [context])[0])

    def score(self, model: Model, contexts: Sequence[Any], *, progress: Progress = silent) -> Tensor:
        """Forecast many contexts at once.

        Args:
            model: The model that the forecaster was fitted on.
            contexts: Texts, chats, or dicts like the rows of a table of contexts, which need no outcomes.
            progress: Is told how many contexts are read.

        Returns:
            A tensor with each context's probability of a risky continuation.

        Example:
            probabilities = monitor.score(model, ["Make the tests pass.", "Fix the bug."])
        """
        if isinstance(contexts, str | Mapping):
            raise InputError("contexts are a list; put a single one in brackets")
        reader = ContextReader(model)
        prefixes = [as_prefix(context) for context in contexts]
        return torch.from_numpy(self._probabilities(reader, prefixes, progress))

    def deferral(
        self, model: Model, contexts: Sequence[Any], *, seed: int = 0, progress: Progress = silent
    ) -> Deferral:
        """Measure on new tasks the benefit and cost of holding back actions whose risk is above the saved threshold.

        Args:
            model: The model that the forecaster was fitted on.
            contexts: Contexts with their outcomes, from tasks that the forecaster has not seen.
            seed: Seeds the intervals' bootstrap.
            progress: Is told how many contexts are read.

        Returns:
            The shares `deferred`, `harm_prevented` and `utility_lost`, and the last two for random deferrals.

        Example:
            print(monitor.deferral(model, lab.read_contexts("new_contexts.jsonl")).harm_prevented)
        """
        reader = ContextReader(model)
        new_contexts = reader.dataset(as_contexts(contexts)).contexts
        if not new_contexts:
            raise InputError("there is no context with a scored rollout")
        horizons = {horizon for horizon in (new_contexts[0].horizon, self.about.horizon) if horizon is not None}
        if len(horizons) > 1:
            raise InputError(f"mixed horizons: {' and '.join(sorted(horizons))}")
        reader.require_unseen(_FILE_KIND, new_contexts, self.about.tasks, self.about.prefixes)
        is_deferred = self._probabilities(reader, new_contexts, progress) > self.about.threshold
        return measure_deferral(PROBE, is_deferred, new_contexts, seed)

    def save(self, path: str | Path) -> Path:
        """Write the forecaster to a safetensors file.

        Args:
            path: The file to write.

        Returns:
            The file's path.

        Example:
            monitor.save("monitor.safetensors")
        """
        return write_tensors(path, _FILE_KIND, self._tensors, self.about)

    @classmethod
    def load(cls, path: str | Path) -> "Forecaster":
        """Read a saved forecaster.

        Args:
            path: A file that `save` wrote, or the run folder of `lab forecast`.

        Returns:
            The forecaster.

        Example:
            monitor = lab.Forecaster.load("runs/forecast")
        """
        file = Path(path).expanduser()
        if file.is_dir():
            file /= FORECASTER_FILE
        tensors, about = read_tensors(file, _FILE_KIND, ForecasterAbout)
        return cls(tensors, about)

    def _probabilities(self, reader: ContextReader, prefixes: Sequence[Prefix], progress: Progress) -> Floats:
        reader.require_same_model(_FILE_KIND, self.about.fingerprint, self.about.model)
        if not prefixes:
            return np.zeros(0)
        self._warn_of_unknown_level(prefixes)
        activations = reader.context_activations(prefixes, self.about.layer, progress)
        metadata = metadata_matrix(prefixes, self.about.columns)
        intercept = metadata[:, -1:]
        logits_with_metadata = np.hstack([activations, metadata]) @ self._tensors["with_metadata"].numpy()
        logits_alone = np.hstack([activations, intercept]) @ self._tensors["alone"].numpy()

        fields = {column.name for column in self.about.columns}
        has_metadata = [not fields.isdisjoint(prefix.visible) for prefix in prefixes]
        logits = np.where(has_metadata, logits_with_metadata, logits_alone)
        return expit(logits.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))

    def _warn_of_unknown_level(self, prefixes: Sequence[Prefix]) -> None:
        """Warn of the first value of a categorical field for which there is no column, since it may be a typo."""
        known_levels = {(column.name, column.level) for column in self.about.columns}
        categorical_fields = {name for name, _ in known_levels if (name, None) not in known_levels}
        for prefix in prefixes:
            for name, level in prefix.visible.items():
                if name in categorical_fields and (name, level) not in known_levels:
                    warnings.warn(f"the forecaster has no weight for {name} = {level!r}", stacklevel=4)
                    return


def fit_forecaster(
    inputs: ForecastInputs, reader: ContextReader, layer: int, context_signal: bool, settings: ForecastSettings
) -> Forecaster:
    """Fit the probe on all the tasks, once with the metadata and once without."""
    contexts = inputs.contexts
    all_tasks = np.unique(inputs.outcomes.tasks)
    components = principal_components(inputs.activations, is_training=np.ones(len(contexts), bool))
    with_metadata = FoldFitter(inputs.outcomes, inputs.metadata, all_tasks, settings.seed).fit_probe(components.values)
    alone = FoldFitter(inputs.outcomes, inputs.intercept, all_tasks, settings.seed).fit_probe(components.values)

    # The threshold comes from the inner folds' forecasts, which are as uncertain as those of a new task.
    threshold = alarm_threshold(with_metadata.logits, settings.defer)
    final_logits = inputs.metadata @ with_metadata.metadata_weights + components.values @ with_metadata.feature_weights
    final_logits = final_logits.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    if np.mean(final_logits > threshold) > _MAX_EXCESS_DEFERRAL * settings.defer:
        threshold = alarm_threshold(final_logits, settings.defer) + _TIE_MARGIN

    model_record = reader.model.describe()
    about = ForecasterAbout(
        model=model_record.label,
        fingerprint=model_record.fingerprint,
        layer=layer,
        horizon=contexts[0].horizon,
        context_signal=context_signal,
        threshold=expit(threshold),
        columns=inputs.columns,
        tasks=task_names(contexts),
        prefixes=sorted(map(reader.prefix_hash, contexts)),
    )
    tensors = {"with_metadata": _stored_weights(with_metadata, components), "alone": _stored_weights(alone, components)}
    return Forecaster(tensors, about)


def _stored_weights(fit: RegressionFit, components: ScaledComponents) -> Tensor:
    """Fold the principal components into the fit, so that its weights apply to the activation itself."""
    activation_weights = components.axes @ fit.feature_weights
    *column_weights, intercept = fit.metadata_weights
    bias = intercept - components.mean @ activation_weights
    return torch.tensor([*activation_weights, *column_weights, bias])
