"""What a diff has beside the outputs: log-probabilities, activations and a run of `lab weights`."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from lab.diffing.traces.columns import Trace
from lab.diffing.traces.config import OVERALL, Metric
from lab.diffing.traces.outputs import activations_of
from lab.diffing.traces.pairing import Pairing
from lab.diffing.traces.records import LayerShift, RuntimeDiff, WeightEvidence
from lab.diffing.traces.rows import FORMAT_VERSION
from lab.diffing.weights.records import WeightsResult
from lab.errors import InputError, first_line
from lab.files.nested import parse_json
from lab.runs.folder import RunFolder
from lab.stats.scores import mean


def runtime_diff(pairing: Pairing, hashes: list[str], notes: list[str]) -> RuntimeDiff | None:
    metrics = [Metric(name=name, unit="score", family="runtime") for name in pairing.traces[0].runtime]
    deltas = [delta for delta in pairing.deltas(metrics, runtime=True) if delta.category == OVERALL]
    (first, before), (second, after) = (_activations(*own, notes) for own in zip(pairing.traces, hashes, strict=True))
    shifts, shared = [], [name for name in pairing.shared if name in first and name in second]
    for layer in sorted(before.keys() & after.keys()) if shared else ():
        old, new = before[layer][[first[n] for n in shared]], after[layer][[second[n] for n in shared]]
        if old.shape != new.shape:
            notes.append(f"The models' widths differ, so their activations at layer {layer} are not compared.")
            continue
        prompts, lengths = np.arange(len(shared)), np.linalg.norm(old, axis=1)
        distances = np.linalg.norm(new - old, axis=1) / lengths
        cosines = (old * new).sum(1) / lengths / np.linalg.norm(new, axis=1)
        shifts.append(LayerShift(layer=layer, distance=mean(distances, prompts), cosine=mean(cosines, prompts)))
    return RuntimeDiff(deltas=deltas, activations=shifts) if deltas or shifts else None


def _activations(trace: Trace, sha256: str, notes: list[str]) -> tuple[dict[str, int], dict[int, np.ndarray]]:
    """Each prompt's row, and each layer's rows."""
    if not (file := activations_of(trace.file)).is_file():
        return {}, {}
    try:
        with safe_open(file, "np") as stored:
            about = parse_json((stored.metadata() or {})["whitebox-lab"])
            if about["format_version"] > FORMAT_VERSION:
                raise InputError(f"it has format version {about['format_version']}; upgrade whitebox-lab")
            if about["trace"] != sha256:
                notes.append(f"{file.name} is left out: the trace has changed since it was written.")
                return {}, {}
            layers = {int(name.removeprefix("layer.")): stored.get_tensor(name) for name in list(stored.keys())}
            return {name: row for row, name in enumerate(about["prompt_ids"])}, layers
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read: {first_line(error)}") from None


def weight_evidence(folder: Path, pairing: Pairing, notes: list[str]) -> WeightEvidence:
    """A trace names its adapter by a hash of its files, and a run that lacks the candidate's is of something else."""
    (run := RunFolder(folder)).manifest("weights")
    result = run.result(WeightsResult)
    baseline, candidate = (
        {own.partition("+")[2] for own in trace.conditions["fingerprint"] if "+" in own} for trace in pairing.traces
    )
    hashes = [change.sha256[:16] for change in result.changes]
    for reading in (change.reading for change in result.changes):
        if reading and reading.monitor:
            reading.monitor.watched = []  # Their text may be redacted in the traces.
    if candidate - set(hashes):
        raise InputError(f"the candidate was traced with an adapter that is not among the changes in {folder}")
    if not candidate:
        notes.append(
            f"The candidate's trace names no adapter, so nothing confirms that {folder.name} is of its weights."
        )
        return WeightEvidence(path=str(folder), result=result)
    if len({own.partition("+")[0] for trace in pairing.traces for own in trace.conditions["fingerprint"]}) > 1:
        raise InputError(f"the traces are of different base models, so the adapter in {folder} is not all that changed")
    if baseline:
        notes.append("The baseline has an adapter too. Each change in the weights is from the base model.")
    kept = [place for place, own in enumerate(hashes) if own in baseline | candidate]
    labels = {result.changes[place].label for place in kept}
    result.norm, result.changes = [result.norm[n] for n in kept], [result.changes[n] for n in kept]
    result.cosine = [[result.cosine[first][second] for second in kept] for first in kept]
    result.pairs = [pair for pair in result.pairs if {pair.first, pair.second} <= labels]
    result.alignments = [item for item in result.alignments if item.change in labels]
    return WeightEvidence(path=str(folder), result=result)


def kinds_of(runtime: RuntimeDiff | None, weights: WeightEvidence | None) -> set[str]:
    names = [delta.name for delta in runtime.deltas] if runtime else []
    readings = [change.reading for change in weights.result.changes if change.reading] if weights else []
    present = {
        "logprobs": any(name.endswith("_logprob") for name in names),
        "weights": weights,
        "activations": any(name.startswith(("residual_norm", "projection")) for name in names)
        or any(reading.activation_difference or reading.monitor for reading in readings),
    }
    return {kind for kind, found in present.items() if found}
