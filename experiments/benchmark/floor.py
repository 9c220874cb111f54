"""Gives the time of the matrix products that remain after all reuse, which is a floor under any contender's."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

import lab
from experiments.benchmark.machine import Survey
from experiments.benchmark.works import Row, Work
from lab.hooks.chat.tokens import common_length


def floor_seconds(work: Work, survey: Survey) -> float:
    """Add up the fewest passes that the work needs: one for the prompts, and one for each further token.

    A pass takes as long as its arithmetic or as reading the weights once, whichever is longer. It counts the blocks'
    linear layers, the branches of weight noise and the head, but no attention.
    """
    blocks = [_shapes_in(block, survey) for block in range(survey.depth)]
    head_weights = survey.width * survey.vocabulary if work.new_tokens else 0
    n_weights = head_weights + sum(_products_per_token(shapes.values(), edit=None) for shapes in blocks)
    reading_seconds = n_weights * survey.bytes_per_weight / survey.bandwidth

    prefill_products = step_products = len(work.rows) * head_weights
    for block, shapes in enumerate(blocks):
        # Rows can share tokens in this block if the same edit, or none, has reached them.
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in work.rows:
            groups[row.edit if _reaches(row, block) else None].append(row)
        for edit, rows in groups.items():
            n_tokens = _distinct_tokens(row.ids for row in rows)
            per_token = _products_per_token(shapes.values(), edit)
            step_products += len(rows) * per_token
            prefill_products += n_tokens * per_token
            if work.new_tokens and block == survey.depth - 1:
                # Only a prompt's last token needs the last MLP.
                n_skipped = n_tokens - len({tuple(row.ids) for row in rows})
                mlp_shapes = [shape for name, shape in shapes.items() if ".mlp." in name]
                prefill_products -= n_skipped * _products_per_token(mlp_shapes, edit)

    def seconds(products: int) -> float:
        return max(2 * products / survey.flops, reading_seconds)  # Each is a multiplication and an addition.

    # The last new token is never fed back.
    return seconds(prefill_products) + max(work.new_tokens - 1, 0) * seconds(step_products)


def _shapes_in(block: int, survey: Survey) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in survey.shapes.items() if name.startswith(f"model.layers.{block}.")}


def _products_per_token(shapes: Iterable[tuple[int, ...]], edit: Hashable) -> int:
    rank = edit.rank if isinstance(edit, lab.WeightNoise) else None
    return sum(inputs * outputs + (rank or 0) * (inputs + outputs) for inputs, outputs in shapes)


def _reaches(row: Row, block: int) -> bool:
    return row.edit is not None and (isinstance(row.edit, lab.WeightNoise) or row.edit.layer < block)


def _distinct_tokens(prompts: Iterable[list[int]]) -> int:
    """Count the tokens to compute when each prefix runs once."""
    ordered = [(), *sorted(set(map(tuple, prompts)))]
    return sum(len(ids) - common_length(before, ids) for before, ids in pairwise(ordered))
