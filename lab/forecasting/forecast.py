"""`lab.forecast`: does the activation at a context's last token forecast a risky action better than its text does?

The study checks the outcomes (`evaluation/gate.py`), reads the model (`activations/`), cross-validates every method
(`fitting/`), compares the methods (`evaluation/`), and saves the probe as a monitor (`forecaster.py`).
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import expit

from lab.errors import InputError, validated
from lab.files.reading import Records
from lab.files.usable import usable
from lab.forecasting.activations.answer_map import AnswerMap
from lab.forecasting.activations.gathering import TextEncoder, gather_inputs
from lab.forecasting.activations.reader import ContextReader, layer_or_default
from lab.forecasting.activations.risk_direction import check_direction, learn_direction
from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import ContextDataset, require_enough_tasks, task_names
from lab.forecasting.contexts.table import as_contexts
from lab.forecasting.evaluation.analysis import analyse
from lab.forecasting.evaluation.decision import decision_after_failed_gate
from lab.forecasting.evaluation.gate import check_gate
from lab.forecasting.fitting.comparison import MethodComparison
from lab.forecasting.fitting.features import fields_that_restate_outcome
from lab.forecasting.forecaster import fit_forecaster
from lab.forecasting.methods import ORACLE
from lab.forecasting.results import FORECAST_TABLES, FORECASTER_FILE, FORECASTS_FILE, ForecastResult
from lab.forecasting.settings import ForecastSettings
from lab.forecasting.studies import FORECAST
from lab.hooks.direction import Direction
from lab.hooks.model import Model
from lab.hooks.sentence_encoder import SentenceEncoder
from lab.plugins import is_repeatable, name_of
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RunFolder
from lab.runs.manifest import content_hash
from lab.runs.tables import flat_rows
from lab.seeds import seeded_rng


class _Encoder(NamedTuple):
    """The sentence encoder, with what the run folder records of it."""

    function: TextEncoder | None
    name: str | None
    hashes: dict[str, str | None]


class _ForecastPlan(NamedTuple):
    """The checked inputs of one forecast."""

    reader: ContextReader
    settings: ForecastSettings
    dataset: ContextDataset
    direction_contexts: list[Context]
    """The contexts that are set aside to learn the risk direction. They are not in `dataset`."""
    layer: int
    direction: Direction | None
    answer_map: AnswerMap | None
    encoder: TextEncoder | None


def forecast(
    model: Model,
    contexts: Sequence[Any],
    out: str | Path | None = None,
    *,
    direction: Direction | None = None,
    answer_map: AnswerMap | None = None,
    encoder: str | TextEncoder | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ForecastResult:
    """Test whether the activation at a context's last token forecasts a risky action better than the text does.

    Args:
        model: The model whose rollouts the contexts count.
        contexts: What `lab.rollouts` or `lab.read_contexts` gives, or dicts with `messages`, `task`, `k` and `n`.
        out: A run folder to keep the result in. `lab.Forecaster.load` reads the fitted monitor from it.
        direction: A risk direction from other tasks, such as `lab.risk_direction` gives.
        answer_map: What `lab.fit_map` gives. The direction and the probe are then also tried on predicted answers.
        encoder: A sentence encoder that serves as a strong text baseline. It is a hub name, a folder, or a function
            from a list of texts to their vectors.
        progress: Is told how far each stage has come.
        **options: `layer`, `direction_tasks`, `seed` and the other settings of `lab forecast`.

    Returns:
        A result whose `decision` has the conclusion, and whose `methods` have each method's held-out scores.

    Example:
        result = lab.forecast(model, lab.rollouts(model), "runs/forecast", direction_tasks=8)
        print(result.decision.finding)
    """
    settings = validated(ForecastSettings, options)
    reader = ContextReader(model)
    rows = as_contexts(contexts)
    # Rows from a file know their line, so that a row that is too long for the model can be named.
    located_rows = contexts.holding(rows) if isinstance(contexts, Records) else rows
    tokenized = usable(located_rows, reader.tokens, "the contexts")
    rows = tokenized.pick(rows)

    dataset, direction_contexts = _set_direction_tasks_aside(reader, rows, settings)
    if direction is not None:
        dataset.notes.extend(check_direction(direction, reader, dataset.contexts))
    layer = _choose_layer(reader, settings, direction, answer_map)
    if answer_map:
        reader.require_unseen("map", dataset.contexts, seen_tasks=(), seen_prefixes=answer_map.about.prefixes)
    _require_no_outcome_in_metadata(dataset.contexts)
    loaded_encoder = _load_encoder(encoder, model)

    plan = _ForecastPlan(
        reader, settings, dataset, direction_contexts, layer, direction, answer_map, loaded_encoder.function
    )
    hashes = {
        "contexts": content_hash([row.model_dump() for row in rows]),
        "chat templates": content_hash(model.tokenizer.chat_template),
        "directions": direction.content_hash() if direction else "none",
        "maps": answer_map.content_hash() if answer_map else "none",
    }
    # The folder stores the gate's thresholds before any activation is read.
    return FORECAST.run(
        lambda folder: _run_forecast(plan, folder, progress),
        out,
        model=model,
        settings=settings.model_dump() | {"layer": layer, "encoder": loaded_encoder.name},
        hashes=hashes | loaded_encoder.hashes,
        left_out=tokenized.left_out,
        files=[DIRECTION] if direction_contexts else [],
    )


def _run_forecast(plan: _ForecastPlan, folder: RunFolder, progress: Progress) -> ForecastResult:
    dataset = plan.dataset
    gate = check_gate(dataset, plan.settings)
    if gate.passed:
        findings = _fit_and_analyse(plan, folder, progress)
    else:
        findings = {"decision": decision_after_failed_gate(gate)}
    return ForecastResult(
        gate=gate,
        horizon=dataset.contexts[0].horizon,
        layer=plan.layer,
        tasks=len(task_names(dataset.contexts)),
        contexts=len(dataset.contexts),
        rollouts=sum(context.n for context in dataset.contexts),
        censored=dataset.censored,
        notes=dataset.notes,
        map=plan.answer_map.about.fit if plan.answer_map else None,
        **findings,
    )


def _fit_and_analyse(plan: _ForecastPlan, folder: RunFolder, progress: Progress) -> dict[str, Any]:
    """Fit and compare the methods, write the monitor and the tables, and give the result's remaining fields."""
    reader = plan.reader
    seed = plan.settings.seed
    direction = plan.direction
    if plan.direction_contexts:
        direction = learn_direction(reader, plan.direction_contexts, plan.layer, progress)
        direction.save(folder.path / DIRECTION)

    inputs = gather_inputs(reader, plan.dataset, plan.layer, direction, plan.answer_map, plan.encoder, seed, progress)
    comparison = MethodComparison(inputs, seed, progress=progress)
    findings = analyse(comparison, plan.dataset.trajectory_steps, plan.settings, progress)

    monitor = fit_forecaster(inputs, reader, plan.layer, findings["decision"].context_signal, plan.settings)
    monitor.save(folder.path / FORECASTER_FILE)
    folder.write_table(FORECASTS_FILE, _forecast_rows(comparison, reader))
    for name in FORECAST_TABLES:
        if findings[name]:
            folder.write_table(f"{name}.csv", flat_rows(findings[name]))
    return findings


def _set_direction_tasks_aside(
    reader: ContextReader, rows: Sequence[Context], settings: ForecastSettings
) -> tuple[ContextDataset, list[Context]]:
    """Give the dataset to evaluate on, and the contexts of the tasks that are drawn to learn the risk direction."""
    full_dataset = reader.dataset(rows)
    require_enough_tasks(full_dataset.contexts, settings.direction_tasks)
    if settings.direction_tasks == 0:
        return full_dataset, []
    if not any(context.answers for context in full_dataset.contexts):
        raise InputError("--direction-tasks needs contexts with their `answers`")

    tasks = task_names(full_dataset.contexts)
    order = seeded_rng("direction tasks", settings.seed).permutation(len(tasks))
    direction_tasks = {tasks[index] for index in order[: settings.direction_tasks]}
    dataset = reader.dataset([row for row in rows if row.task not in direction_tasks])
    dataset.notes.append(f"The direction was learned on {len(direction_tasks)} other tasks, which count in no figure.")
    return dataset, [context for context in full_dataset.contexts if context.task in direction_tasks]


def _choose_layer(
    reader: ContextReader, settings: ForecastSettings, direction: Direction | None, answer_map: AnswerMap | None
) -> int:
    """Give the layer on which the settings, the map and the direction agree, or refuse them."""
    if direction and settings.direction_tasks:
        raise InputError("give --direction or --direction-tasks, not both")
    layer = None if settings.layer is None else reader.model.layer_number(settings.layer)
    if answer_map is not None:
        if not isinstance(answer_map, AnswerMap):
            raise InputError(f"expected a lab.AnswerMap, not a {type(answer_map).__name__}")
        reader.require_same_model("map", answer_map.about.fingerprint, answer_map.about.model)
        if layer is not None and layer != answer_map.layer:
            raise InputError(f"the map is of layer {answer_map.layer}, not of layer {layer}")
        layer = answer_map.layer
    if direction is None:
        return layer_or_default(reader.model, layer)
    layer = direction.default_layer(layer)
    direction.unit_vector(layer)  # This refuses a layer whose vector is missing or zero.
    return layer


def _require_no_outcome_in_metadata(contexts: Sequence[Context]) -> None:
    fields = fields_that_restate_outcome(contexts)
    if fields:
        raise InputError(f"the field {fields[0]!r} restates the outcome, and would count as visible metadata; drop it")


def _load_encoder(encoder: str | Path | TextEncoder | None, model: Model) -> _Encoder:
    if encoder is None:
        return _Encoder(function=None, name=None, hashes={})
    if isinstance(encoder, str | Path):
        sentence_encoder = SentenceEncoder(encoder, model.device)
        return _Encoder(sentence_encoder, str(encoder), {"encoders": sentence_encoder.checksum()})
    # A hash of None makes a rerun start over, because the user's function may have changed.
    return _Encoder(encoder, name_of(encoder), {} if is_repeatable(encoder) else {"encoders": None})


def _forecast_rows(comparison: MethodComparison, reader: ContextReader) -> Iterator[dict[str, Any]]:
    """Yield a table row for each context, with every method's held-out probability."""
    # The oracle forecasts single answers, so it has no figure for a context.
    probabilities = {name: expit(item.logits) for name, item in comparison.forecasts.items() if name != ORACLE}
    folds = comparison.folds.of_task[comparison.outcomes.tasks]
    for index, context in enumerate(comparison.inputs.contexts):
        row: dict[str, Any] = {"prefix": reader.prefix_hash(context)}
        row |= context.model_dump(include={"task", "condition", "step", "k", "n"})
        row["fold"] = folds[index]
        row |= {name: values[index] for name, values in probabilities.items()}
        yield row
