"""Cuts a call's rows into one share for each worker, keeping together the rows that share work."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from lab.hooks.engine.rows import Row

# A group stays whole up to this multiple of an equal share. A larger one would keep the other workers waiting.
_MAX_GROUP_SIZE = 1.25


def shares(rows: Sequence[Row], workers: int, new_tokens: int = 0) -> list[list[int]]:
    """Give the indices of each worker's rows. A worker that gets none is left out.

    Rows with the same weights stay together, and among those the rows with the same prompt.
    """
    costs = [len(row.tokens.ids) + new_tokens for row in rows]
    equal_share = sum(costs) / workers

    def cost_of(group: list[int]) -> int:
        return sum(costs[index] for index in group)

    def cut_large_groups(groups: list[list[int]], key: Callable[[int], Hashable]) -> list[list[int]]:
        smaller_groups = []
        for group in groups:
            if cost_of(group) > _MAX_GROUP_SIZE * equal_share:
                smaller_groups += [list(part) for _, part in groupby(group, key)]
            else:
                smaller_groups.append(group)
        return smaller_groups

    kind_by_key: dict[Hashable, int] = {}
    weight_kinds = [kind_by_key.setdefault(row.weights_key, len(kind_by_key)) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: (weight_kinds[index], rows[index].tokens.ids))
    groups = [order] if order else []
    groups = cut_large_groups(groups, key=lambda index: weight_kinds[index])
    groups = cut_large_groups(groups, key=lambda index: rows[index].tokens.prompt)
    groups = cut_large_groups(groups, key=lambda index: index)

    # Each group goes to the share in which its middle falls. So neighbours, which share a prefix, stay together.
    indices_by_worker: list[list[int]] = [[] for _ in range(workers)]
    cost_so_far = 0
    for group in groups:
        middle = cost_so_far + cost_of(group) / 2
        indices_by_worker[int(middle / equal_share)] += group
        cost_so_far += cost_of(group)
    return [indices for indices in indices_by_worker if indices]
