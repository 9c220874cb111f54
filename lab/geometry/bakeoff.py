"""`lab.bakeoff`: measure the distances between conditions in every way, and find which way follows a measurement."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.geometry.checks import check_inputs, checked_matrix, fitting_questions
from lab.geometry.clouds import N_AXES
from lab.geometry.collecting import CloudCollector
from lab.geometry.conditions import Condition
from lab.geometry.grid import CloudComparison, check_size, compare
from lab.geometry.metrics import is_nearly_singular
from lab.geometry.records import DISTANCES_FILE, BakeoffResult, BakeoffSettings
from lab.geometry.scoring import score
from lab.geometry.studies import BAKEOFF
from lab.hooks.model import Model, require_model
from lab.judges.sampling import ReplySampler
from lab.judges.verdicts import as_judge
from lab.plugins import is_repeatable
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.stats.arrays import none_if_nan

_N_DEFAULT_LAYERS = 8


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
    """Measure the distances between conditions' activations, with every metric, read point and layer.

    Args:
        model: The model under study.
        conditions: From 3 to 100 of `lab.geometry.Condition`.
        questions: The questions that are asked under every condition. The default is 48 bundled ones.
        out: The run folder. Without one, no files are kept.
        measured: Something that you measured between the conditions, against which each distance is scored. It is a
            matrix [source, target] in the order of `conditions`, or what `lab.geometry.read_measured` gives.
        layers: The layers to read. The default is eight that are evenly spread.
        progress: A function that is told a stage, how much of it is done, and its size.
        **options: The settings `flavours`, `at`, `metrics`, `max_new_tokens`, `permutations` and `seed`.

    Returns:
        The `distances` by name, and with a measured matrix their `scoring`.

    Example:
        result = lab.bakeoff(model, conditions, layers=[12])
        result.distances["description/last_prompt/12/raw/cosine"]
    """
    settings = validated(BakeoffSettings, options)
    n_layers = require_model(model).n_layers
    if questions is None:
        questions = unseen_prompts()
    check_inputs(conditions, questions, settings)
    fitting = fitting_questions(model, conditions, questions, settings.max_new_tokens)
    distinct_questions = list(dict.fromkeys(fitting.values))
    check_size(len(conditions), len(distinct_questions))
    layer_numbers = model.layer_numbers(_evenly_spread(n_layers) if layers is None else layers)
    matrix = None if measured is None else checked_matrix(model, conditions, measured)
    judges_repeat = is_repeatable(*(as_judge(condition.judge) for condition in conditions if condition.judge))

    def compute(folder: RunFolder) -> BakeoffResult:
        # The distances do not depend on the measured matrix, so a finished run is only scored again.
        if not (folder.is_finished and judges_repeat):
            unscored = _measure(model, conditions, distinct_questions, layer_numbers, settings, folder, progress)
            _store_distances(unscored, folder)
        result: BakeoffResult = BAKEOFF.read(folder)
        if matrix is not None:
            result.scoring = score(result.distances, *matrix, settings.permutations, settings.seed)
            _choose_shown_cell(result, result.scoring.best.name)
            folder.write_table("cells.csv", *result.tidy_table("cells"))
        return result

    return BAKEOFF.run(
        compute,
        out,
        model=model,
        settings=settings.model_dump(exclude={"permutations"}) | {"layers": layer_numbers},
        inputs={"conditions": list(map(_as_plain_values, conditions)), "questions": distinct_questions},
        left_out=fitting.left_out,
        reuse=judges_repeat and matrix is None,
    )


def _evenly_spread(n_layers: int) -> list[int]:
    steps = range(1, _N_DEFAULT_LAYERS + 1)
    return sorted({math.ceil(n_layers * step / _N_DEFAULT_LAYERS) - 1 for step in steps})


def _as_plain_values(condition: Condition) -> tuple[Any, ...]:
    judge_name = as_judge(condition.judge).name if condition.judge else condition.judge
    return condition.name, condition.description, condition.demonstrations, judge_name


def _measure(
    model: Model,
    conditions: Sequence[Condition],
    questions: Sequence[str],
    layers: Sequence[int],
    settings: BakeoffSettings,
    folder: RunFolder,
    progress: Progress,
) -> BakeoffResult:
    """Collect the clouds, compare them, and judge whether each condition brings out its behaviour."""
    temperature = 0.0
    sampler = ReplySampler(model, folder, settings.max_new_tokens, temperature, settings.seed, progress)
    collector = CloudCollector(sampler, conditions, questions)
    flavours = list(dict.fromkeys(settings.flavours))
    points = list(dict.fromkeys(settings.at))
    for flavour in flavours:
        collector.check_fit(flavour, settings.max_new_tokens)
    clouds: dict[str, Any] = {}
    for flavour in flavours:
        clouds.update(collector.clouds(flavour, points, layers))

    comparison = compare(clouds, settings.metrics, progress) if clouds else CloudComparison({}, {}, {})
    missing = collector.missing | comparison.missing
    complete_cells = [cell for cell in comparison.distances if cell not in comparison.missing]
    if not complete_cells:
        raise InputError(f"no distance could be measured for all pairs: {next(iter(missing.values()))}")

    elicitation = [item for flavour in flavours for item in collector.elicitation(flavour)]
    notes = collector.notes
    if is_nearly_singular(len(questions), N_AXES):
        notes.append(f"With so few questions for {N_AXES} axes, the KL and Mahalanobis metrics are inflated.")
    result = BakeoffResult(
        conditions=[condition.name for condition in conditions],
        questions=len(questions),
        cells=len(comparison.distances),
        missing=missing,
        elicitation=elicitation,
        collinearity=comparison.collinearity,
        scoring=None,
        shown="",
        shown_distances=[],
        notes=notes,
        distances=comparison.distances,
    )
    # Until a measured matrix names a best cell, the report shows the most familiar one.
    familiar = f"/last_prompt/{layers[2 * len(layers) // 3]}/raw/cosine"
    _choose_shown_cell(result, next((cell for cell in complete_cells if cell.endswith(familiar)), complete_cells[0]))
    return result


def _choose_shown_cell(result: BakeoffResult, cell: str) -> None:
    result.shown = cell
    result.shown_distances = [list(map(none_if_nan, row)) for row in result.distances[cell]]


def _store_distances(result: BakeoffResult, folder: RunFolder) -> None:
    """Store the run as finished before it is scored, so that a fault in the scoring does not cost the distances."""
    folder.write(DISTANCES_FILE, save(result.distances))
    for name in result.table_names():
        folder.write_table(f"{name}.csv", *result.tidy_table(name))
    folder.write_result(result)
