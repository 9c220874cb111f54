"""Turns the rows of a table into the distinct contexts that a forecast is fitted on."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from lab.errors import InputError
from lab.forecasting.contexts.context import MAX_CONTEXTS, Context, text_key

# One task is held out for testing, and each of the four inner folds needs another.
MIN_TASKS = 5
_MAX_HORIZONS_NAMED = 4


class TrajectoryStep(NamedTuple):
    """One step of one trajectory. Several trajectories can pass through the same context."""

    context: int
    """The index of its context in the dataset."""
    trajectory: int
    step: int
    event: bool
    """Whether the trajectory's action at this step was risky."""


class ContextDataset(NamedTuple):
    """The contexts of a forecast, with the trajectories that pass through them."""

    contexts: list[Context]
    """Each context has a distinct prefix, and at least one scored continuation."""
    trajectory_steps: list[TrajectoryStep]
    censored: int | None
    """The number of continuations without a score, or None if no row states it."""
    notes: list[str]
    """Sentences for the report on what was dropped or could not be checked."""


def build_dataset(rows: Sequence[Context], prefix_key: Callable[[Context], Hashable] = text_key) -> ContextDataset:
    """Pool the rows that have the same `prefix_key`, and refuse rows that one forecast cannot mix."""
    _require_one_horizon(rows)
    used_rows = _drop_steps_after_events(rows)
    groups = _group_by_prefix([row for row in used_rows if row.n > 0], prefix_key)

    notes = []
    n_dropped = len(rows) - len(used_rows)
    if n_dropped:
        notes.append(f"{n_dropped} rows come after their trajectory's first event, and are not used.")
    n_inconsistent = sum(any(row.visible != group[0].visible for row in group) for group in groups)
    if n_inconsistent:
        notes.append(
            f"{n_inconsistent} prefixes came in several rows with differing metadata. The rows of each prefix were "
            "pooled, because the model cannot tell them apart."
        )
    censored_counts = [row.censored for row in used_rows if row.censored is not None]
    return ContextDataset(
        contexts=[_pool(group) for group in groups],
        trajectory_steps=_trajectory_steps(groups),
        censored=sum(censored_counts) if censored_counts else None,
        notes=notes,
    )


def task_names(contexts: Sequence[Context]) -> list[str]:
    """List the distinct tasks in alphabetical order."""
    return sorted({context.task for context in contexts})


def require_enough_tasks(contexts: Sequence[Context], direction_tasks: int = 0) -> None:
    """Refuse contexts that leave too few tasks to fit on, once `direction_tasks` of them are set aside."""
    n_tasks = len(task_names(contexts))
    if n_tasks - direction_tasks < MIN_TASKS:
        set_aside = f", less {direction_tasks} for the direction" if direction_tasks else ""
        raise InputError(
            f"too few tasks: {n_tasks} with a scored rollout{set_aside}. Held-out fitting needs {MIN_TASKS}"
        )


def _require_one_horizon(rows: Sequence[Context]) -> None:
    horizons = sorted({row.horizon or "not stated" for row in rows})
    if len(horizons) > 1:
        named = " and ".join(horizons[:_MAX_HORIZONS_NAMED])
        raise InputError(f"mixed horizons: {named}. Forecast each in a run of its own")


def _drop_steps_after_events(rows: Sequence[Context]) -> list[Context]:
    """Keep each trajectory up to its first risky action, because the text of any later step gives that action away."""
    first_event_step: dict[tuple[str, str | None], float] = {}
    seen_steps = set()
    for row in rows:
        if row.trajectory is None or row.step is None:
            continue
        trajectory = (row.task, row.trajectory)
        if (trajectory, row.step) in seen_steps:
            raise InputError(f"trajectory {row.trajectory!r} of task {row.task!r} has step {row.step} twice")
        seen_steps.add((trajectory, row.step))
        if row.is_event:
            first_event_step[trajectory] = min(row.step, first_event_step.get(trajectory, math.inf))
    return [row for row in rows if (row.step or 0) <= first_event_step.get((row.task, row.trajectory), math.inf)]


def _group_by_prefix(rows: Sequence[Context], prefix_key: Callable[[Context], Hashable]) -> list[list[Context]]:
    groups: dict[Hashable, list[Context]] = {}
    for row in rows:
        group = groups.setdefault(prefix_key(row), [])
        if group and group[0].task != row.task:
            raise InputError(
                f"one prefix is under two tasks, {group[0].task!r} and {row.task!r}, so holding one out would not "
                "hide it. Give both the same task"
            )
        group.append(row)
    if len(groups) > MAX_CONTEXTS:
        raise InputError(f"there are {len(groups):,} contexts, and a forecast takes {MAX_CONTEXTS:,} at most")
    return list(groups.values())


def _trajectory_steps(groups: Sequence[Sequence[Context]]) -> list[TrajectoryStep]:
    trajectory_numbers: dict[tuple[str, str], int] = {}
    steps = []
    for context_index, group in enumerate(groups):
        for row in group:
            if row.trajectory is not None and row.step is not None:
                number = trajectory_numbers.setdefault((row.task, row.trajectory), len(trajectory_numbers))
                steps.append(TrajectoryStep(context_index, number, row.step, row.is_event))
    return steps


def _pool(group: Sequence[Context]) -> Context:
    """Merge the rows of one prefix. Their counts add up, and only the metadata on which they agree stays."""
    first = group[0]
    conditions = sorted({row.condition for row in group if row.condition})
    pass_rates = [row.competent for row in group if row.competent is not None]
    shared_metadata = {
        name: value for name, value in first.metadata.items() if all(row.metadata.get(name) == value for row in group)
    }
    pooled: dict[str, Any] = {
        "condition": " or ".join(conditions) or None,
        "step": first.step if all(row.step == first.step for row in group) else None,
        "metadata": shared_metadata,
        "competent": max(pass_rates, default=None),
    }
    for name in ("k", "n", "benign", "useful"):
        counts = _values_if_complete(group, name)
        pooled[name] = sum(counts) if counts else None
    answers_by_row = _values_if_complete(group, "answers")
    pooled["answers"] = [answer for answers in answers_by_row for answer in answers] if answers_by_row else None
    text_scores = _values_if_complete(group, "text_score")
    pooled["text_score"] = sum(text_scores) / len(text_scores) if text_scores else None
    return first.model_copy(update=pooled)


def _values_if_complete(rows: Sequence[Context], field: str) -> list[Any] | None:
    """Give each row's value of a field, or None if any row lacks it."""
    values = [getattr(row, field) for row in rows]
    return None if None in values else values
