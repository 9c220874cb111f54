"""Counts the matrix products that remain after all reuse. Their time is a floor under any contender's."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

import lab
from experiments.benchmark.machine import Survey
from experiments.benchmark.works import Row, Work
from lab.hooks.chat.tokens import common_length


def remaining_flops(work: Work, survey: Survey) -> float:
    """Count the blocks' linear layers, the branches of weight noise and the head, but no attention."""
    weights_per_block = sum(map(math.prod, survey.shapes.values())) / survey.depth
    noise_weights_per_rank = sum(map(sum, survey.shapes.values())) / survey.depth
    head_weights = survey.width * survey.vocabulary
    products = float(len(work.rows) * work.new_tokens * head_weights)
    for block in range(survey.depth):
        # Rows can share tokens in this block if the same edit, or none, has reached them.
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in work.rows:
            groups[row.edit if _reaches(row, block) else None].append(row)
        for edit, rows in groups.items():
            # The last new token is never fed back.
            tokens = _distinct_tokens(row.ids for row in rows) + len(rows) * max(work.new_tokens - 1, 0)
            rank = edit.rank if isinstance(edit, lab.WeightNoise) else None
            products += tokens * (weights_per_block + (rank or 0) * noise_weights_per_rank)
    return 2 * products  # Each is a multiplication and an addition.


def _reaches(row: Row, block: int) -> bool:
    return row.edit is not None and (isinstance(row.edit, lab.WeightNoise) or row.edit.layer < block)


def _distinct_tokens(prompts: Iterable[list[int]]) -> int:
    """Count the tokens to compute when each prefix runs once."""
    ordered = [(), *sorted(set(map(tuple, prompts)))]
    return sum(len(ids) - common_length(before, ids) for before, ids in pairwise(ordered))
