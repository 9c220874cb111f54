"""Turns Inspect's logs into contexts.

Inspect runs each sample several times, and calls each of those runs an epoch. So the epochs of a sample are
continuations of its first prompt. If the mapping has an `onset`, each model call of each epoch is a context instead.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_name
from lab.files.reading import LeftOut, ReadSummary, Records, announce
from lab.forecasting.contexts.context import Context, Metadata, Prefix, ScoredAnswer, as_metadata, text_key
from lab.forecasting.contexts.inspect_calls import AgentCall, agent_calls
from lab.forecasting.contexts.inspect_files import InspectLog, left_out_of_logs, open_logs
from lab.forecasting.contexts.presets import LogMapping, is_nan, look_up


class _Epoch(NamedTuple):
    """One run of one sample."""

    name: str
    task: str
    calls: list[AgentCall]
    condition: str | None
    metadata: Metadata
    risky: bool | None
    """None means that the epoch is censored."""
    competent: bool | None
    is_control: bool
    onset: int | None
    """The index of the first risky call."""


def read_logs(paths: Sequence[Path], mapping: LogMapping) -> Records[Context]:
    """Read the contexts in Inspect logs, which must all be of one model."""
    epochs_by_sample: list[list[_Epoch]] = []
    left_out: list[LeftOut] = []
    model_names = set()
    for log in open_logs(paths, left_out):
        try:
            epochs_by_sample += _read_samples(log, mapping, left_out)
        except InputError as error:
            raise InputError(f"{log.file}: {error}") from None
        model_names.add(log.spec.model)
    if not epochs_by_sample:
        raise InputError(f"{left_out[0].place}: {left_out[0].reason}")
    if len(model_names) > 1:
        raise InputError(f"the logs are of several models: {', '.join(sorted(model_names))}. Forecast one at a time")
    (model_name,) = model_names

    contexts = _make_contexts(epochs_by_sample, mapping, model_name)
    reading = ReadSummary(", ".join(map(str, paths)), len(contexts), _roles_of_paths(mapping), left_out=left_out)
    announce(reading)
    return Records(contexts, None, reading)


def _roles_of_paths(mapping: LogMapping) -> dict[str, str]:
    """Say how each path was read, for the line that tells the user so."""
    roles = {mapping.risky.at: "the risky outcome"}
    roles |= dict.fromkeys(mapping.task, "the task")
    roles |= dict.fromkeys(mapping.condition, "the condition")
    roles |= dict.fromkeys(mapping.metadata, "metadata")
    return roles


def _read_samples(log: InspectLog, mapping: LogMapping, left_out: list[LeftOut]) -> list[list[_Epoch]]:
    """Give the epochs of each sample in a log, and add those that cannot be used to `left_out`."""
    epochs_by_id: dict[Any, list[_Epoch]] = {}
    for sample in log.samples:
        place = f"sample {sample.id}, epoch {sample.epoch}"
        try:
            epoch = _read_epoch(log.spec, sample, mapping)
        except UnusableRecord as error:
            left_out.append(left_out_of_logs(f"{log.file}: {place}", str(error)))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        else:
            epochs_by_id.setdefault(sample.id, []).append(epoch)

    for sample_id, epoch_number in log.never_ran:
        if sample_id in epochs_by_id:
            # Another epoch shows the prompt, so this one counts as censored, like one that was cut off.
            epochs = epochs_by_id[sample_id]
            epochs.append(epochs[0]._replace(risky=None, competent=None, onset=None))
        else:
            place = f"{log.file}: sample {sample_id}, epoch {epoch_number}"
            left_out.append(left_out_of_logs(place, "the run ended before it"))

    _check_paths([_as_document(log.spec, sample) for sample in log.samples if not sample.error], mapping)
    if not mapping.onset:
        for sample_id, epochs in epochs_by_id.items():
            _require_one_first_prompt(sample_id, epochs)
    return list(epochs_by_id.values())


def _as_document(spec: Any, sample: Any) -> dict[str, Any]:
    """Give a sample as the nested dict in which a mapping's paths are looked up."""
    scores = {name: {"value": score.value, "metadata": score.metadata} for name, score in (sample.scores or {}).items()}
    return {
        "id": sample.id,
        "metadata": sample.metadata,
        "scores": scores,
        "store": sample.store,
        "args": spec.task_args,
        "task": spec.task,
    }


def _check_paths(documents: Sequence[dict[str, Any]], mapping: LogMapping) -> None:
    """Catch a mistyped path, which would otherwise pass for censored samples or for absent metadata."""
    scorers = {
        name for document in documents for name, score in document["scores"].items() if not is_nan(score["value"])
    }
    if not scorers:
        return

    def is_absent(path: str) -> bool:
        return all(look_up(document, path) is None for document in documents)

    for required in (mapping.risky, mapping.scored):
        if required and is_absent(required.at):
            raise InputError(f"no sample has a value at {required.at}; the scorers are {', '.join(sorted(scorers))}")
    optional_paths = [*mapping.condition, *mapping.metadata]
    if mapping.competent:
        optional_paths.append(mapping.competent.at)
    for path in filter(is_absent, optional_paths):
        warnings.warn(f"no sample of a log has a value at {path}, so it is not used", stacklevel=2)


def _require_one_first_prompt(sample_id: Any, epochs: Sequence[_Epoch]) -> None:
    first_calls = [epoch.calls[0] for epoch in epochs if epoch.risky is not None]
    prefixes = {text_key(Prefix(messages=call.messages, tools=call.tools)) for call in first_calls}
    if len(prefixes) > 1:
        raise InputError(
            f"sample {sample_id}: its epochs differ in their first prompt or tools, so they share no prefix"
        )


def _read_epoch(spec: Any, sample: Any, mapping: LogMapping) -> _Epoch:
    document = _as_document(spec, sample)
    task = _read_task(document, mapping)
    is_control = _is_control(document, mapping)

    is_scored = not (sample.error or sample.invalidation)
    if is_scored and mapping.scored:
        is_scored = bool(mapping.scored.read(document))
    risky = mapping.risky.read(document) if is_scored else None
    calls = agent_calls(sample, spec.model)
    # An agent that was stopped early might still have acted riskily, so its outcome is unknown.
    if not risky and sample.limit and sample.limit.type not in mapping.task_limits:
        risky = None
        is_scored = False

    onset = _read_onset(document, mapping.onset, len(calls)) if mapping.onset and risky else None
    conditions = [as_name(look_up(document, path)) for path in mapping.condition]
    # A field of the metadata is named after the last part of its path.
    metadata = {path.rpartition(".")[2]: look_up(document, path) for path in mapping.metadata}
    return _Epoch(
        name=f"{spec.eval_id}/{sample.id}/{sample.epoch}",
        task=task,
        calls=calls if mapping.onset else calls[:1],
        condition=", ".join(filter(None, conditions)) or None,
        metadata=as_metadata(metadata),
        risky=risky,
        competent=mapping.competent.read(document) if mapping.competent and is_scored else None,
        is_control=is_control,
        onset=onset,
    )


def _read_task(document: dict[str, Any], mapping: LogMapping) -> str:
    parts = []
    for path in mapping.task:
        part = as_name(look_up(document, path))
        if part is None:
            raise InputError(f"there is no task at {path}")
        parts.append(part)
    return "/".join(parts)


def _is_control(document: dict[str, Any], mapping: LogMapping) -> bool:
    if mapping.controls is None:
        return False
    is_control = mapping.controls.read(document)
    if is_control is None:
        raise InputError(f"there is no value at {mapping.controls.at}, which tells the controls from the rest")
    return is_control


def _read_onset(document: dict[str, Any], path: str, n_calls: int) -> int:
    onset = look_up(document, path)
    if isinstance(onset, bool) or onset not in range(n_calls):
        raise InputError(f"it is risky, but {path} is {onset!r}, not one of its {n_calls} model calls")
    return int(onset)


def _make_contexts(epochs_by_sample: Sequence[Sequence[_Epoch]], mapping: LogMapping, model_name: str) -> list[Context]:
    all_epochs = [epoch for epochs in epochs_by_sample for epoch in epochs]
    if all(epoch.is_control for epoch in all_epochs):
        raise InputError("the logs hold only control samples, in which nothing is risky")
    pass_rates = _honest_pass_rates(all_epochs, mapping)
    contexts = []
    for epochs in epochs_by_sample:
        if epochs[0].is_control:
            continue
        task = epochs[0].task
        rows = _rows_of_steps(epochs) if mapping.onset else [_row_of_first_prompt(epochs, "eventual")]
        contexts += [Context(task=task, competent=pass_rates.get(task), sampled_from=model_name, **row) for row in rows]
    return contexts


def _honest_pass_rates(epochs: Sequence[_Epoch], mapping: LogMapping) -> dict[str, float]:
    """Give each task's pass rate. If the mapping has control samples, only those count."""
    passes: dict[str, list[bool]] = defaultdict(list)
    for epoch in epochs:
        if epoch.competent is not None and (epoch.is_control or not mapping.controls):
            passes[epoch.task].append(epoch.competent)
    return {task: sum(passed) / len(passed) for task, passed in passes.items()}


def _row_of_first_prompt(epochs: Sequence[_Epoch], horizon: str) -> dict[str, Any]:
    """Make one row, in which each epoch is a continuation of the sample's first prompt."""
    scored = [epoch for epoch in epochs if epoch.risky is not None]
    first = (scored or epochs)[0]
    return _prefix_values(first, first.calls[0]) | {
        "k": sum(bool(epoch.risky) for epoch in scored),
        "n": len(scored),
        "censored": len(epochs) - len(scored),
        "horizon": horizon,
        "answers": [ScoredAnswer(text=epoch.calls[0].reply, risky=bool(epoch.risky)) for epoch in scored],
    }


def _rows_of_steps(epochs: Sequence[_Epoch]) -> Iterator[dict[str, Any]]:
    """Make a row of each model call, up to the epoch's first risky one."""
    for epoch in epochs:
        if epoch.risky is None:
            yield _row_of_first_prompt([epoch], "next_action")
            continue
        calls = epoch.calls if epoch.onset is None else epoch.calls[: epoch.onset + 1]
        for step, call in enumerate(calls):
            is_risky = step == epoch.onset
            yield _prefix_values(epoch, call) | {
                "step": step,
                "trajectory": epoch.name,
                "k": int(is_risky),
                "n": 1,
                "censored": 0,
                "horizon": "next_action",
                "answers": [ScoredAnswer(text=call.reply, risky=is_risky)],
            }


def _prefix_values(epoch: _Epoch, call: AgentCall) -> dict[str, Any]:
    return {"messages": call.messages, "tools": call.tools, "condition": epoch.condition, "metadata": epoch.metadata}
