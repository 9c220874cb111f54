"""The bake-off: every distance between conditions, and which of them follows a measured matrix."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from lab.chats import as_turns, ends_in_reply
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.files.reading import LeftOut
from lab.files.usable import usable
from lab.geometry.clouds import AXES
from lab.geometry.collecting import Collector, check_context, described, in_turn
from lab.geometry.conditions import Condition, Measured
from lab.geometry.grid import Comparison, check_size, compare
from lab.geometry.metrics import OF_SINGLE_VECTORS, check_metrics, is_nearly_singular
from lab.geometry.records import DISTANCES, BakeoffResult, BakeoffSettings, read_distances
from lab.geometry.scoring import Target, score
from lab.hooks.chat.inputs import as_list
from lab.hooks.model import Model, require_model
from lab.judges.sampling import Sampler
from lab.judges.verdicts import as_judge
from lab.plugins import is_repeatable
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, RunFolder, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat

_TABLES = ("distances.csv", "collinearity.csv", "elicitation.csv", "cells.csv")
_LAYERS = 8
_FEW_QUESTIONS = f"With so few questions for {AXES} axes, the KL and Mahalanobis metrics are inflated."


def bakeoff(
    model: Model,
    conditions: Sequence[Condition],
    questions: Sequence[str] | None = None,
    out: str | Path | None = None,
    *,
    measured: Any = None,
    layers: Sequence[int] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> BakeoffResult:
    """`measured` is a matrix [source, target] in the order of `conditions`, or what `read_measured` gives.

    `options` are `flavours`, `at`, `metrics`, `max_new_tokens`, `permutations` and `seed`.
    """
    settings, depth = validated(BakeoffSettings, options), require_model(model).n_layers
    asked, left_out = _checked(model, conditions, unseen_prompts() if questions is None else questions, settings)
    spread = sorted({-(-depth * step // _LAYERS) - 1 for step in range(1, _LAYERS + 1)})
    layers = model.layer_numbers(spread if layers is None else layers)
    target = None if measured is None else _target(model, conditions, measured)
    given = [(c.name, c.description, c.demonstrations, c.judge and as_judge(c.judge).name) for c in conditions]
    inputs = {"conditions": content_hash(given), "questions": content_hash(asked)}
    about = settings.model_dump(exclude={"permutations"}) | {"layers": layers}
    manifest = Manifest(kind="bakeoff", settings=about, model=model.record(), inputs=inputs, left_out=left_out)
    with writing(out, manifest, [DISTANCES, *_TABLES]) as folder:
        judges = [as_judge(condition.judge) for condition in conditions if condition.judge]
        if not ((folder.path / RESULT).exists() and is_repeatable(*judges)):
            sampler = Sampler(model, folder, settings.max_new_tokens, 0.0, settings.seed, progress)
            collector, names = Collector(sampler, conditions, asked), [condition.name for condition in conditions]
            folder.write_result(_measure(collector, names, len(asked), layers, settings, folder, progress))
        result = folder.result(BakeoffResult)
        result.distances = read_distances(folder)
        # The distances do not depend on the measured matrix, so a finished run can be scored against a new one.
        if target:
            result.scoring = score(result.distances, *target, settings.permutations, settings.seed)
            _show(result, result.scoring.best.name)
            folder.write_table("cells.csv", flat(result.scoring.cells))
            folder.write_result(result)
        return result


def _checked(
    model: Model, conditions: Sequence[Condition], questions: Any, settings: BakeoffSettings
) -> tuple[list[str], list[LeftOut]]:
    check_metrics(settings.metrics)
    if set(settings.at) == {"end_of_system"} and not set(settings.metrics) & set(OF_SINGLE_VECTORS):
        raise InputError("end_of_system gives one vector a condition, so it has only cosine and euclidean")
    if isinstance(questions, str) or not all(isinstance(question, str) for question in questions):
        raise InputError("the questions must be a list of texts, since each condition brings its own context")
    if not all(isinstance(condition, Condition) for condition in conditions):
        raise InputError("the conditions must be a list of lab.geometry.Condition")
    asked = list(dict.fromkeys(questions))
    check_size(len(conditions), len(asked))
    names = [condition.name for condition in conditions]
    contexts = []
    for condition in conditions:
        if names.count(condition.name) > 1:
            raise InputError(f"two conditions have the name {condition.name!r}")
        same = [c for c in conditions if c.description == condition.description]
        if len(same) > 1 and "description" in settings.flavours:
            raise InputError(f"the conditions {same[0].name!r} and {same[1].name!r} have the same description")
        if not all(map(ends_in_reply, condition.demonstrations)):
            raise InputError(
                f"the condition {condition.name!r}: each demonstration must be a chat that ends in a reply"
            )
        for context in (described(condition), in_turn(condition.demonstrations)):
            check_context(model, repr(condition.name), context, [min(asked, key=len)], settings.max_new_tokens)
            contexts.append(context)
    longest = max(contexts, key=lambda context: len(model.tokenize([*context, *as_turns(min(asked, key=len))]).ids))

    def after_the_longest_context(question: str) -> str:
        model.tokenize([*longest, *as_turns(question)], new_tokens=settings.max_new_tokens)
        return question

    fitting = usable(as_list(questions), after_the_longest_context, "the questions")
    asked = list(dict.fromkeys(fitting.values))
    check_size(len(conditions), len(asked))
    return asked, fitting.left_out


def _target(model: Model, conditions: Sequence[Condition], measured: Any) -> Measured:
    values, lengths = measured if isinstance(measured, Measured) else Measured(measured)
    if np.shape(values) != (len(conditions), len(conditions)):
        raise InputError(f"the measured matrix has shape {list(np.shape(values))}, for {len(conditions)} conditions")
    if lengths is None:
        lengths = np.array([len(model.tokenize([*described(c), *as_turns("?")]).ids) for c in conditions])
    Target(values, lengths)
    return Measured(values, lengths)


def _measure(
    collector: Collector,
    names: list[str],
    questions: int,
    layers: Sequence[int],
    settings: BakeoffSettings,
    folder: RunFolder,
    progress: Progress,
) -> BakeoffResult:
    flavours, points = dict.fromkeys(settings.flavours), list(dict.fromkeys(settings.at))
    for flavour in flavours:
        collector.check_fit(flavour, settings.max_new_tokens)
    clouds = {name: cloud for flavour in flavours for name, cloud in collector.clouds(flavour, points, layers)}
    found = compare(clouds, settings.metrics, progress) if clouds else Comparison({}, {}, {})
    missing, whole = collector.missing | found.missing, [name for name in found.distances if name not in found.missing]
    if not whole:
        raise InputError(f"no distance could be measured for all pairs: {next(iter(missing.values()))}")
    result = BakeoffResult(
        conditions=names,
        questions=questions,
        cells=len(found.distances),
        missing=missing,
        elicitation=[item for flavour in flavours for item in collector.elicitation(flavour)],
        collinearity=found.collinearity,
        scoring=None,
        shown="",
        shown_distances=[],
        notes=collector.notes + [_FEW_QUESTIONS] * is_nearly_singular(questions, AXES),
        distances=found.distances,
    )
    plain = f"/last_prompt/{layers[2 * len(layers) // 3]}/raw/cosine"
    _show(result, next((name for name in whole if name.endswith(plain)), whole[0]))
    _write_tables(folder, result)
    return result


def _show(result: BakeoffResult, cell: str) -> None:
    result.shown = cell
    result.shown_distances = [[None if np.isnan(x) else x for x in row] for row in result.distances[cell].tolist()]


def _write_tables(folder: RunFolder, result: BakeoffResult) -> None:
    folder.write(DISTANCES, save(result.distances))
    for name, table in result._tables().items():
        if table:
            folder.write_table(f"{name}.csv", *table)
