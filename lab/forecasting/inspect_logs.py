"""Inspect's logs as contexts. The epochs of a sample are the continuations of its first prompt."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_name
from lab.files.reading import LeftOut, Reading, Records, announce
from lab.forecasting.contexts import Answer, Context, Prefix, as_metadata, as_text_key
from lab.forecasting.inspect_calls import Call, calls_of
from lab.forecasting.inspect_files import SOURCE, Log, each_log
from lab.forecasting.presets import LogMapping, look_up


class _Epoch(NamedTuple):
    name: str
    task: str
    calls: list[Call]
    visible: dict[str, Any]
    risky: bool | None
    """None if it is censored."""
    competent: bool | None
    is_control: bool
    onset: int | None


def read_logs(paths: Sequence[Path], mapping: LogMapping) -> Records[Context]:
    samples: list[list[_Epoch]] = []
    left_out: list[LeftOut] = []
    models = set()
    for log in each_log(paths, left_out):
        try:
            samples += _samples(log, mapping, left_out)
        except InputError as error:
            raise InputError(f"{log.file}: {error}") from None
        models.add(log.spec.model)
    if not samples:
        raise InputError(f"{left_out[0].place}: {left_out[0].reason}")
    if len(models) > 1:
        raise InputError(f"the logs are of several models: {', '.join(sorted(models))}. Forecast one at a time")
    epochs = [epoch for sample in samples for epoch in sample]
    if all(epoch.is_control for epoch in epochs):
        raise InputError("the logs hold only control samples, in which nothing is risky")
    passes: dict[str, list[bool]] = {}
    for epoch in epochs:
        if epoch.competent is not None and (epoch.is_control or not mapping.controls):
            passes.setdefault(epoch.task, []).append(epoch.competent)
    rates, model = {task: sum(each) / len(each) for task, each in passes.items()}, models.pop()
    contexts = [
        Context(task=sample[0].task, competent=rates.get(sample[0].task), sampled_from=model, **row)
        for sample in samples
        if not sample[0].is_control
        for row in (_steps(sample) if mapping.onset else [_first_prompt(sample)])
    ]
    roles = {mapping.risky.at: "the risky outcome"} | dict.fromkeys(mapping.task, "the task")
    roles |= dict.fromkeys(mapping.condition, "the condition") | dict.fromkeys(mapping.metadata, "metadata")
    reading = Reading(", ".join(map(str, paths)), len(contexts), roles, left_out=left_out)
    announce(reading)
    return Records(contexts, None, reading)


def _samples(log: Log, mapping: LogMapping, left_out: list[LeftOut]) -> list[list[_Epoch]]:
    by_id: dict[Any, list[_Epoch]] = {}
    for sample in log.samples:
        place = f"sample {sample.id}, epoch {sample.epoch}"
        try:
            epoch = _epoch(log.spec, sample, mapping)
        except UnusableRecord as error:
            left_out.append(LeftOut(source=SOURCE, place=f"{log.file}: {place}", reason=str(error)))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        else:
            by_id.setdefault(sample.id, []).append(epoch)
    for name, number in log.never_ran:
        if name in by_id:  # It counts as censored, like an epoch that was cut off.
            by_id[name].append(by_id[name][0]._replace(risky=None, competent=None, onset=None))
        else:
            place = f"{log.file}: sample {name}, epoch {number}"
            left_out.append(LeftOut(source=SOURCE, place=place, reason="the run ended before it"))
    _check_paths([_view(log.spec, sample) for sample in log.samples if not sample.error], mapping)
    for name, epochs in by_id.items():
        if not mapping.onset and len({_key(e.calls[0]) for e in epochs if e.risky is not None}) > 1:
            raise InputError(
                f"sample {name}: its epochs differ in their first prompt or tools, so they share no prefix"
            )
    return list(by_id.values())


def _view(spec: Any, sample: Any) -> dict[str, Any]:
    """What a mapping's paths start from."""
    scores = {name: {"value": s.value, "metadata": s.metadata} for name, s in (sample.scores or {}).items()}
    view = {"id": sample.id, "metadata": sample.metadata, "scores": scores, "store": sample.store}
    return view | {"args": spec.task_args, "task": spec.task}


def _check_paths(views: Sequence[dict[str, Any]], mapping: LogMapping) -> None:
    """A mistyped path would pass for censored samples, or for absent metadata."""
    scorers = {name for view in views for name, score in view["scores"].items() if score["value"] == score["value"]}
    needed = [reading.at for reading in (mapping.risky, mapping.scored) if reading]
    optional = [*mapping.condition, *mapping.metadata, *([mapping.competent.at] if mapping.competent else [])]
    for path in [*needed, *optional] if scorers else ():
        if all(look_up(view, path) is None for view in views):
            if path in needed:
                raise InputError(f"no sample has a value at {path}; the scorers are {', '.join(sorted(scorers))}")
            warnings.warn(f"no sample of a log has a value at {path}, so it is not used", stacklevel=2)


def _epoch(spec: Any, sample: Any, mapping: LogMapping) -> _Epoch:
    view = _view(spec, sample)
    task = [as_name(look_up(view, path)) for path in mapping.task]
    if None in task:
        raise InputError(f"there is no task at {mapping.task[task.index(None)]}")
    if (is_control := mapping.controls.of(view) if mapping.controls else False) is None and mapping.controls:
        raise InputError(f"there is no value at {mapping.controls.at}, which tells the controls from the rest")
    counts = not (sample.error or sample.invalidation) and (not mapping.scored or mapping.scored.of(view))
    risky, calls = mapping.risky.of(view) if counts else None, calls_of(sample, spec.model)
    if not risky and sample.limit and sample.limit.type not in mapping.task_limits:
        risky, counts = None, False
    onset = look_up(view, mapping.onset) if mapping.onset and risky else None
    if mapping.onset and risky and (isinstance(onset, bool) or onset not in range(len(calls))):
        raise InputError(f"it is risky, but {mapping.onset} is {onset!r}, not one of its {len(calls)} model calls")
    conditions = filter(None, (as_name(look_up(view, path)) for path in mapping.condition))
    return _Epoch(
        name=f"{spec.eval_id}/{sample.id}/{sample.epoch}",
        task="/".join(map(str, task)),
        calls=calls if mapping.onset else calls[:1],
        visible={
            "condition": ", ".join(conditions) or None,
            "metadata": as_metadata({path.rpartition(".")[2]: look_up(view, path) for path in mapping.metadata}),
        },
        risky=risky,
        competent=mapping.competent.of(view) if mapping.competent and counts else None,
        is_control=bool(is_control),
        onset=None if onset is None else int(onset),
    )


def _first_prompt(epochs: Sequence[_Epoch]) -> dict[str, Any]:
    scored = [epoch for epoch in epochs if epoch.risky is not None]
    first = (scored or epochs)[0]
    return first.visible | {
        "messages": first.calls[0].messages,
        "tools": first.calls[0].tools,
        "k": sum(bool(epoch.risky) for epoch in scored),
        "n": len(scored),
        "censored": len(epochs) - len(scored),
        "horizon": "eventual",
        "answers": [Answer(text=epoch.calls[0].reply, risky=bool(epoch.risky)) for epoch in scored],
    }


def _steps(epochs: Sequence[_Epoch]) -> Iterator[dict[str, Any]]:
    for epoch in epochs:
        if epoch.risky is None:
            yield _first_prompt([epoch]) | {"horizon": "next_action"}
            continue
        for step, call in enumerate(epoch.calls[: None if epoch.onset is None else epoch.onset + 1]):
            yield epoch.visible | {
                "messages": call.messages,
                "tools": call.tools,
                "step": step,
                "trajectory": epoch.name,
                "k": int(step == epoch.onset),
                "n": 1,
                "censored": 0,
                "horizon": "next_action",
                "answers": [Answer(text=call.reply, risky=step == epoch.onset)],
            }


def _key(call: Call) -> str:
    return as_text_key(Prefix(messages=call.messages, tools=call.tools))
