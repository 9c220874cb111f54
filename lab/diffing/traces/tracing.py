"""`lab.trace`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lab.diffing.traces import outputs
from lab.diffing.traces.collector import Collector
from lab.diffing.traces.columns import Trace
from lab.diffing.traces.config import OVERALL, Metric, SuitePrompt
from lab.diffing.traces.plan import Plan
from lab.diffing.traces.records import Profile, TraceResult
from lab.diffing.traces.rows import Row
from lab.errors import InputError
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, as_judge, unanswered_note
from lab.progress import Progress, in_parts, silent
from lab.runs.folder import MANIFEST, PREVIOUS, RunFolder, write_file, writing
from lab.runs.log import Log, Logged
from lab.runs.manifest import Manifest, content_hash
from lab.stats.scores import bounded_mean, mean

_RECORDED = {"model_label", "max_tokens", "record_outputs", "collect_layers", "return_logprobs"}


class _Line(Logged):
    row: Row


def trace(
    model: Model,
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    label: str | None = None,
    judges: Mapping[str, AnyJudge] | None = None,
    progress: Progress = silent,
) -> TraceResult:
    """Run a suite greedily, and write a line of metrics for each reply to the result's `trace_path`.

    `config` is a TOML file, or the keys of its `[behavior_trace]`. With `out` every file goes there, and `label` names
    them. Each of `judges` gives a metric of that name: its score over 100.
    """
    plan, judging = Plan(config, label), {name: as_judge(judge) for name, judge in (judges or {}).items()}
    settings, given = plan.settings, None if out is None else Path(out).expanduser()
    place = given or plan.config.output or outputs.USUAL_FOLDER
    collector, file = Collector(plan, require_model(model), judging), plan.trace_file(given, place)
    sources = {"suite": plan.suite_file} if plan.suite_file else {}
    inputs = [*sources.values(), *filter(None, [plan.config.file])]
    with outputs.shared_folder(place, [file.name, settings.json_filename], inputs) as folder:
        _write_trace(plan, collector, file, model.rows_per_call, progress)
        read, hashes = Trace(file), outputs.hashes_of(plan.config, sources | {"trace": file})
        if activations := collector.activations(hashes["trace"]):
            write_file(outputs.activations_of(file), activations)
        metrics = plan.metrics(list(read.metrics))
        shown = settings.model_dump(include=_RECORDED) | {"n_prompts": read.rows, "scorers": plan.scoring.names}
        runtime = {
            "enabled": True,
            "backend": "torch",
            **settings.model_dump(include={"collect_layers", "return_logprobs"}),
            "values": sorted(read.runtime),
            "activations": outputs.activations_of(file).name if activations else None,
        }
        unread = {name: int(column.unreadable.sum()) for name, column in read.metrics.items()}
        result = TraceResult(
            trace=outputs.trace_summary(read, settings.model_label, None, settings),
            trace_path=str(file),
            model=collector.record,
            suite=outputs.suite_summary(settings, [read], metrics),
            config=shown,
            profile=list(_profile(read, metrics)),
            runtime_evidence=runtime if plan.collects else None,
            reproducibility=outputs.reproducibility(
                "trace", plan.config, [read], folder, artifact_hashes=hashes, scorers=shown["scorers"], generation=shown
            ),
            ignored=plan.config.ignored,
            notes=unanswered_note(read.unanswered)
            + [f"{count} verdicts on {name} are missing." for name, count in unread.items() if count > read.unanswered]
            + [f"No scorer gives the metric {m.name}." for m in settings.metrics if m.name not in read.metrics]
            + collector.primitives.notes,
        )
        outputs.publish(folder, settings.json_filename, result, {"n_observations": read.rows})
        return folder.attach(result)


def _write_trace(plan: Plan, collector: Collector, file: Path, size: int, progress: Progress) -> None:
    """Beside the trace is the run that made it, which resumes, and which tells whose file that is."""
    settings, work = plan.settings, RunFolder(file.with_name(f"{file.name}.run"))
    manifest = Manifest(
        kind="trace rows",
        settings=settings.model_dump(include=_RECORDED) | collector.conditions | {"runtime": plan.collects},
        model=collector.record,
        inputs={
            "prompts": content_hash([prompt.model_dump() for prompt in settings.prompts]),
            "primitive's vectors": collector.primitives.hash,
            "judges": collector.judges_hash,
        },
    )
    started = (work.path / MANIFEST).exists()
    faults = work.manifest().differences(manifest) if started else []
    if file.exists() and not started:
        faults.append("lab trace did not write it")
    if faults:
        raise InputError(f"{file} is another trace: {'; '.join(faults)}. Choose another --label or --out")

    def collect(prompts: Sequence[SuitePrompt], ids: list[str]) -> list[_Line]:
        return [_Line(id=name, row=row) for name, row in zip(ids, collector.rows(prompts), strict=True)]

    written_earlier = _written_earlier(work)
    with writing(work.path, manifest) as folder:
        log = Log(folder, _Line)
        lines = []
        for number, part in enumerate(in_parts(settings.prompts, size, partial(progress, "prompts"))):
            lines += log.unit(f"part{number}", len(part), partial(collect, part))
        content = _as_trace(lines)
        if file.exists() and file.read_bytes() not in (content, *written_earlier):
            raise InputError(f"{file} has been edited since it was written. Move it, or choose another --label")
        write_file(file, content)
        folder.write_result({"trace": file.name})


def _written_earlier(work: RunFolder) -> list[bytes]:
    """Give what the trace's run wrote. While a run starts over, the trace is still that of the previous one."""
    return [_as_trace(folder.read_log(_Line)) for folder in (work, RunFolder(work.path / PREVIOUS))]


def _as_trace(lines: Sequence[_Line]) -> bytes:
    return "".join(json.dumps(line.row.model_dump(exclude_none=True)) + "\n" for line in lines).encode()


def _profile(read: Trace, metrics: Sequence[Metric]) -> Iterator[Profile]:
    categories = np.array([asked.category for asked in read.prompts.values()])
    for metric in metrics:
        column = read.metrics[metric.name]
        for category in (OVERALL, *read.categories):
            inside = (column.counts + column.unreadable > 0) & ((categories == category) | (category == OVERALL))
            values, prompts = np.where(column.counts, column.sums, np.nan)[inside], np.flatnonzero(inside)
            is_share = metric.unit != "count" and column.span[1] <= 1
            if score := bounded_mean(values, prompts, top=1) if is_share else mean(values, prompts):
                yield Profile(name=metric.name, category=category, mean=score)
