"""The evidence that a diff may have beside the replies: log-probabilities, activations and a run of `lab weights`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from lab.diffing.studies import WEIGHTS
from lab.diffing.traces.comparing.pairing import PairedTraces
from lab.diffing.traces.config import OVERALL, MetricSpec
from lab.diffing.traces.loaded_trace import Trace
from lab.diffing.traces.output_folder import activations_file
from lab.diffing.traces.records import LayerShift, RuntimeDiff, WeightEvidence
from lab.diffing.traces.rows import FORMAT_VERSION
from lab.diffing.weights.records import WeightsResult
from lab.errors import InputError, first_line
from lab.files.nested import parse_json
from lab.runs.folder import RunFolder
from lab.stats.scores import mean

# A model's fingerprint is "BASE" or "BASE+ADAPTER", where ADAPTER is this many characters of the adapter's SHA-256.
_ADAPTER_HASH_LENGTH = 16


class _StoredActivations(NamedTuple):
    index_of_prompt: dict[str, int]
    by_layer: dict[int, np.ndarray]
    """Each array is [prompts, d_model]."""

    def select(self, layer: int, prompt_ids: Sequence[str]) -> np.ndarray:
        return self.by_layer[layer][[self.index_of_prompt[prompt_id] for prompt_id in prompt_ids]]


def compare_runtime_evidence(
    paired: PairedTraces, baseline_hash: str, candidate_hash: str, notes: list[str]
) -> RuntimeDiff | None:
    """Compare what both traces measured inside their models. Return None if they have nothing of that in common."""
    metrics = [MetricSpec(name=name, unit="score", family="runtime") for name in paired.baseline.runtime]
    deltas = [delta for delta in paired.deltas(metrics, runtime=True) if delta.category == OVERALL]

    before = _read_activations(paired.baseline, baseline_hash, notes)
    after = _read_activations(paired.candidate, candidate_hash, notes)
    shifts = _layer_shifts(before, after, paired.shared_ids, notes) if before and after else []
    if not deltas and not shifts:
        return None
    return RuntimeDiff(deltas=deltas, activations=shifts)


def read_weight_evidence(folder: Path, paired: PairedTraces, notes: list[str]) -> WeightEvidence:
    """Read a run of `lab weights`, and refuse it if it is not about the adapter with which the candidate was traced."""
    run = RunFolder(folder)
    run.manifest(WEIGHTS.kind)  # This refuses a folder that holds another kind of run.
    result: WeightsResult = WEIGHTS.read(run)
    for change in result.changes:
        if change.reading and change.reading.monitor:
            change.reading.monitor.watched = []  # The traces may redact the text of these chats.

    baseline_adapters = _adapter_hashes(paired.baseline)
    candidate_adapters = _adapter_hashes(paired.candidate)
    if not candidate_adapters:
        notes.append(
            f"The candidate's trace names no adapter, so nothing confirms that {folder.name} is of its weights."
        )
        return WeightEvidence(path=str(folder), result=result)

    change_hashes = [change.sha256[:_ADAPTER_HASH_LENGTH] for change in result.changes]
    if not candidate_adapters <= set(change_hashes):
        raise InputError(f"the candidate was traced with an adapter that is not among the changes in {folder}")
    if len(_base_hashes(paired.baseline) | _base_hashes(paired.candidate)) > 1:
        raise InputError(f"the traces are of different base models, so the adapter in {folder} is not all that changed")
    if baseline_adapters:
        notes.append("The baseline has an adapter too. Each change in the weights is from the base model.")

    traced_adapters = baseline_adapters | candidate_adapters
    _keep_changes(result, [index for index, sha256 in enumerate(change_hashes) if sha256 in traced_adapters])
    return WeightEvidence(path=str(folder), result=result)


def kinds_of_evidence(runtime: RuntimeDiff | None, weights: WeightEvidence | None) -> set[str]:
    """Say which of "logprobs", "activations" and "weights" the diff has."""
    kinds = set()
    if runtime:
        for delta in runtime.deltas:
            if delta.name.endswith("_logprob"):
                kinds.add("logprobs")
            if delta.name.startswith(("residual_norm", "projection")):
                kinds.add("activations")
    if weights:
        kinds.add("weights")
        for change in weights.result.changes:
            if change.reading and (change.reading.activation_difference or change.reading.monitor):
                kinds.add("activations")
    return kinds


def _read_activations(trace: Trace, trace_hash: str, notes: list[str]) -> _StoredActivations | None:
    """Read the activations beside a trace, unless there are none or they belong to an earlier version of it."""
    file = activations_file(trace.file)
    if not file.is_file():
        return None
    try:
        with safe_open(file, "np") as tensors:
            metadata = parse_json((tensors.metadata() or {})["whitebox-lab"])
            if metadata["format_version"] > FORMAT_VERSION:
                raise InputError(f"it has format version {metadata['format_version']}; upgrade whitebox-lab")
            if metadata["trace"] != trace_hash:
                notes.append(f"{file.name} is left out: the trace has changed since it was written.")
                return None
            names = tensors.keys()
            by_layer = {int(name.removeprefix("layer.")): tensors.get_tensor(name) for name in names}
            index_of_prompt = {prompt_id: index for index, prompt_id in enumerate(metadata["prompt_ids"])}
            return _StoredActivations(index_of_prompt, by_layer)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read: {first_line(error)}") from None


def _layer_shifts(
    before: _StoredActivations, after: _StoredActivations, shared_ids: Collection[str], notes: list[str]
) -> list[LayerShift]:
    prompt_ids = [name for name in shared_ids if name in before.index_of_prompt and name in after.index_of_prompt]
    if not prompt_ids:
        return []
    clusters = np.arange(len(prompt_ids))  # Each prompt is an independent sample.
    shifts = []
    for layer in sorted(before.by_layer.keys() & after.by_layer.keys()):
        old = before.select(layer, prompt_ids)
        new = after.select(layer, prompt_ids)
        if old.shape != new.shape:
            notes.append(f"The models' widths differ, so their activations at layer {layer} are not compared.")
            continue
        old_norms = np.linalg.norm(old, axis=1)
        distances = np.linalg.norm(new - old, axis=1) / old_norms
        cosines = (old * new).sum(axis=1) / old_norms / np.linalg.norm(new, axis=1)
        shifts.append(LayerShift(layer=layer, distance=mean(distances, clusters), cosine=mean(cosines, clusters)))
    return shifts


def _base_hashes(trace: Trace) -> set[str]:
    return {fingerprint.partition("+")[0] for fingerprint in trace.conditions["fingerprint"]}


def _adapter_hashes(trace: Trace) -> set[str]:
    return {fingerprint.partition("+")[2] for fingerprint in trace.conditions["fingerprint"] if "+" in fingerprint}


def _keep_changes(result: WeightsResult, indices: Sequence[int]) -> None:
    """Cut the result down to the changes at these indices."""
    result.changes = [result.changes[index] for index in indices]
    result.norm = [result.norm[index] for index in indices]
    result.cosine = [[result.cosine[first][second] for second in indices] for first in indices]
    labels = {change.label for change in result.changes}
    result.pairs = [pair for pair in result.pairs if pair.first in labels and pair.second in labels]
    result.alignments = [alignment for alignment in result.alignments if alignment.change in labels]
