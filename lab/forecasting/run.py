"""The study: the gate, then activations, the race of forecasts, and the run folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scipy.special import expit

from lab.errors import InputError, validated
from lab.files.reading import Records
from lab.files.usable import usable
from lab.forecasting.analysis import analyse
from lab.forecasting.answer_map import AnswerMap
from lab.forecasting.contexts import Context, Dataset, require_tasks
from lab.forecasting.decision import uninformative
from lab.forecasting.directions import check_direction, learn_direction, require_unseen
from lab.forecasting.features import outcome_fields
from lab.forecasting.forecaster import fit_forecaster
from lab.forecasting.gate import gate
from lab.forecasting.gathering import Encode, gather
from lab.forecasting.race import Race
from lab.forecasting.reading import Reader, require_same_model, usual_layer
from lab.forecasting.records import FORECAST_TABLES, FORECASTER, ORACLE, ForecastResult, ForecastSettings
from lab.forecasting.table import as_contexts
from lab.hooks.direction import Direction
from lab.hooks.model import Model
from lab.hooks.sentences import SentenceEncoder
from lab.plugins import is_repeatable, name_of
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RESULT, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat
from lab.seeds import stream

_FORECASTS = "forecasts.csv"


def forecast(
    model: Model,
    contexts: Sequence[Any],
    out: str | Path | None = None,
    *,
    direction: Direction | None = None,
    answer_map: AnswerMap | None = None,
    encoder: str | Encode | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ForecastResult:
    """Whether the last context token's activation forecasts risk beyond the visible text.

    `contexts` are rows of a table. `encoder` names a sentence encoder, or is a function from texts to vectors.
    `options` are the fields of the forecast's settings.
    """
    settings, reader, rows = validated(ForecastSettings, options), Reader(model), as_contexts(contexts)
    fitting = usable(contexts.holding(rows) if isinstance(contexts, Records) else rows, reader.tokens, "the contexts")
    rows = fitting.pick(rows)
    data, aside = _split(reader, rows, settings)
    data.notes.extend(check_direction(direction, reader, data.contexts) if direction is not None else [])
    layer = _layer(model, settings, direction, answer_map)
    if answer_map:
        require_unseen("map", (), answer_map.about.prefixes, reader, data.contexts)
    if restated := outcome_fields(data.contexts):
        raise InputError(
            f"the field {restated[0]!r} restates the outcome, and would count as visible metadata; drop it"
        )
    encode = SentenceEncoder(encoder, model.device) if isinstance(encoder, str | Path) else encoder
    hashes: dict[str, str | None] = {
        "contexts": content_hash([row.model_dump() for row in rows]),
        "chat templates": content_hash(model.tokenizer.chat_template),
        "directions": direction.content_hash() if direction else "none",
        "maps": answer_map._hash() if answer_map else "none",
    }
    if isinstance(encode, SentenceEncoder) and encode is not encoder:
        hashes["encoders"] = encode.checksum()
    elif not is_repeatable(encode):
        hashes["encoders"] = None
    named = {"layer": layer, "encoder": encode and (str(encoder) if encode is not encoder else name_of(encode))}
    manifest = Manifest(
        kind="forecast",
        settings=settings.model_dump() | named,
        model=model.record(),
        inputs=hashes,
        left_out=fitting.left_out,
    )
    files = [FORECASTER, _FORECASTS, *[DIRECTION] * bool(aside), *(f"{name}.csv" for name in FORECAST_TABLES)]
    # The gate's thresholds are on disk from here on, before any activation is read.
    with writing(out, manifest, files) as folder:
        if (folder.path / RESULT).exists():
            return folder.result(ForecastResult)
        checked = gate(data, settings)
        found: dict[str, Any] = {} if checked.passed else {"decision": uninformative(checked)}
        if checked.passed:
            if aside:
                (direction := learn_direction(reader, aside, layer, progress)).save(folder.path / DIRECTION)
            evidence = gather(reader, data, layer, direction, answer_map, encode, settings.seed, progress)
            race = Race(evidence, settings.seed, progress=progress)
            found = analyse(race, data.visits, settings, progress)
            monitor = fit_forecaster(evidence, reader, layer, found["decision"].context_signal, settings)
            monitor.save(folder.path / FORECASTER)
            folder.write_table(_FORECASTS, _forecasts(race, reader))
            for name in filter(found.get, FORECAST_TABLES):
                folder.write_table(f"{name}.csv", flat(found[name]))
        result = ForecastResult(
            gate=checked,
            horizon=data.contexts[0].horizon,
            layer=layer,
            tasks=len({context.task for context in data.contexts}),
            contexts=len(data.contexts),
            rollouts=sum(context.n for context in data.contexts),
            censored=data.censored,
            notes=data.notes,
            map=answer_map.about.fit if answer_map else None,
            **found,
        )
        folder.write_result(result)
        return folder.attach(result)


def _split(reader: Reader, rows: list[Context], settings: ForecastSettings) -> tuple[Dataset, list[Context]]:
    """The contexts to evaluate on, and those set aside for the direction."""
    whole = reader.dataset(rows)
    require_tasks(whole.contexts, settings.direction_tasks)
    if not settings.direction_tasks:
        return whole, []
    if not any(context.answers for context in whole.contexts):
        raise InputError("--direction-tasks needs contexts with their `answers`")
    tasks = sorted({context.task for context in whole.contexts})
    aside = {
        tasks[i] for i in stream("direction tasks", settings.seed).permutation(len(tasks))[: settings.direction_tasks]
    }
    data = reader.dataset([row for row in rows if row.task not in aside])
    data.notes.append(f"The direction was learned on {len(aside)} other tasks, which count in no figure.")
    return data, [context for context in whole.contexts if context.task in aside]


def _layer(model: Model, settings: ForecastSettings, direction: Direction | None, answer_map: AnswerMap | None) -> int:
    """The one that the settings, the direction and the map agree on."""
    if direction and settings.direction_tasks:
        raise InputError("give --direction or --direction-tasks, not both")
    layer = None if settings.layer is None else model.layer_number(settings.layer)
    if answer_map is not None:
        if not isinstance(answer_map, AnswerMap):
            raise InputError(f"expected a lab.AnswerMap, not a {type(answer_map).__name__}")
        require_same_model("map", answer_map.about.fingerprint, answer_map.about.model, model)
        if layer not in (None, answer_map.layer):
            raise InputError(f"the map is of layer {answer_map.layer}, not of layer {layer}")
        layer = answer_map.layer
    if direction is None:
        return usual_layer(model, layer)
    direction.unit_vector(layer := direction.default_layer(layer))
    return layer


def _forecasts(race: Race, reader: Reader) -> Iterator[dict[str, Any]]:
    chances = {name: expit(found.logits) for name, found in race.forecasts.items() if name != ORACLE}
    for index, context in enumerate(race.evidence.contexts):
        yield {
            "prefix": reader.prefix_hash(context),
            **context.model_dump(include={"task", "condition", "step", "k", "n"}),
            "fold": race.folds.of_task[race.outcomes.tasks[index]],
        } | {name: values[index] for name, values in chances.items()}
