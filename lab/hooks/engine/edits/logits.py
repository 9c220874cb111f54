"""Applies `Amplify` and `ApplyLogits` to logits, and scores given text under them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.engine.rows import Amplification, LogitChange, Row

if TYPE_CHECKING:
    from lab.hooks.engine.local import LocalEngine

# Rows are scored a few at a time, so that the whole logits held at once stay near 256 MB for each model.
_MAX_LOGITS_HELD = 2**26

ScoreRows = Callable[["LocalEngine", Sequence[Row]], list[Tensor]]
"""Gives each row's whole logits, with the vocabulary last, for rows that have no logit edits."""


def apply_changes(
    changes: Sequence[LogitChange], logits: Tensor, references: Mapping["LocalEngine | None", Tensor]
) -> Tensor:
    """Edit float32 [tokens, vocabulary]. `references` has the logits that each `Amplify` compares them with."""
    for change in changes:
        if isinstance(change, Amplification):
            amplified = logits + change.alpha * (logits - references[change.against].to(logits))
            # A token that an earlier edit ruled out stays ruled out, whatever the sign of alpha.
            logits = torch.where(logits.isneginf(), logits, amplified)
        else:
            logits = _call_user_function(change, logits)
    return logits


def _call_user_function(function: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    # The function may write to its input, which other rows can share.
    result = function(logits.clone())
    if not isinstance(result, Tensor) or result.shape != logits.shape or not result.is_floating_point():
        raise InputError(
            f"the function given to ApplyLogits must return a float tensor of its input's shape, {list(logits.shape)}"
        )
    result = result.detach().to(logits)
    if (_can_draw_a_token(logits) & ~_can_draw_a_token(result)).any():
        raise InputError("the function given to ApplyLogits returned NaN or +inf, or set every logit to -inf")
    return result


def _can_draw_a_token(logits: Tensor) -> Tensor:
    return logits.amax(dim=-1).isfinite()


def score_with_logit_edits(
    engine: "LocalEngine",
    rows: Sequence[Row],
    score_plain: Callable[[Sequence[Row]], list[Tensor]],
    score_logits: ScoreRows,
    finish: Callable[[Row, Tensor], Tensor],
    n_scored: Callable[[Row], int],
) -> list[Tensor]:
    """Give one result for each row, with or without logit edits.

    Args:
        engine: The engine of the rows' own model.
        rows: The rows to score.
        score_plain: Gives the results of the rows that have no logit edits.
        score_logits: Gives whole logits. It is called for the other rows, and for what they are compared with.
        finish: Turns a row's edited logits into its result.
        n_scored: The number of positions at which `score_logits` scores a row.
    """
    plain = [index for index, row in enumerate(rows) if not row.logit_changes]
    results = dict(zip(plain, score_plain([rows[index] for index in plain]), strict=True))
    sizes = {index: n_scored(row) * engine.anatomy.vocab_size for index, row in enumerate(rows) if row.logit_changes}
    for part in _parts_that_fit(sizes):
        edited = _edited_logits(engine, [rows[index] for index in part], score_logits)
        for index, logits in zip(part, edited, strict=True):
            results[index] = finish(rows[index], logits)
    return [results[index] for index in range(len(rows))]


def _parts_that_fit(sizes: Mapping[int, int]) -> Iterator[list[int]]:
    """Cut the rows' indices into parts whose logits, counted in `sizes`, can be held at once."""
    part: list[int] = []
    held = 0
    for index, size in sizes.items():
        if part and held + size > _MAX_LOGITS_HELD:
            yield part
            part = []
            held = 0
        part.append(index)
        held += size
    if part:
        yield part


def _edited_logits(engine: "LocalEngine", rows: Sequence[Row], score_logits: ScoreRows) -> Iterator[Tensor]:
    """Score the rows and what they are compared with, and yield each row's logits after its edits."""
    # The rows go in one call with their unedited twins, so that they share what they can.
    rows_by_engine: dict[LocalEngine, list[Row]] = defaultdict(list)
    rows_by_engine[engine] = [replace(row, logit_changes=()) for row in rows]
    twin_indices: list[dict[LocalEngine | None, int]] = [{} for _ in rows]
    for index, row in enumerate(rows):
        for reference in row.references:
            its_rows = rows_by_engine[reference or engine]
            twin_indices[index][reference] = len(its_rows)
            its_rows.append(row.without_edits())
    logits_by_engine = {runner: score_logits(runner, its_rows) for runner, its_rows in rows_by_engine.items()}

    for index, row in enumerate(rows):
        logits = logits_by_engine[engine][index]
        references = {
            reference: _as_matrix(logits_by_engine[reference or engine][twin_index])
            for reference, twin_index in twin_indices[index].items()
        }
        # A user's function gets its logits on the same device as in generation.
        on_device = _as_matrix(logits).to(engine.anatomy.device)
        yield apply_changes(row.logit_changes, on_device, references).reshape(logits.shape)


def _as_matrix(logits: Tensor) -> Tensor:
    return logits.float().reshape(-1, logits.shape[-1])


def refuse_logit_edits(rows: Sequence[Row]) -> None:
    """Raise an error if any row edits its logits, for a pass that cannot apply such an edit."""
    for row in rows:
        for change in row.logit_changes:
            name = "Amplify" if isinstance(change, Amplification) else "ApplyLogits"
            raise InputError(f"{name} edits logits, and gradients are not taken through such an edit")
