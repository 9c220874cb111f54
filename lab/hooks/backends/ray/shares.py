"""Cuts a call's rows into one share a worker, keeping together the rows that share work."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from lab.hooks.engine.rows import Row

# A share may be this much over an equal one, if that keeps a group whole.
_SLACK = 1.25


def shares(rows: Sequence[Row], workers: int, new_tokens: int = 0) -> list[list[int]]:
    """Places in `rows`. Those with the same weights stay together, and within them those with the same prompt.

    A group is cut only if it would keep the other workers waiting.
    """
    costs = [len(row.tokens.ids) + new_tokens for row in rows]
    equal, kinds = sum(costs) / workers, dict[Hashable, int]()
    weights = [kinds.setdefault(row.weights_key, len(kinds)) for row in rows]
    groups = [sorted(range(len(rows)), key=lambda place: (weights[place], rows[place].tokens.ids))]
    cuts: list[Callable[[int], Hashable]] = [weights.__getitem__, lambda place: rows[place].tokens.prompt, int]
    for key in cuts:
        groups = [
            part
            for group in groups
            for part in (
                [list(same) for _, same in groupby(group, key)]
                if sum(costs[place] for place in group) > _SLACK * equal
                else [group]
            )
        ]
    # Neighbours stay neighbours, as prompts that sort together share a prefix.
    found, before = [list[int]() for _ in range(workers)], 0
    for group in filter(None, groups):
        cost = sum(costs[place] for place in group)
        found[int((before + cost / 2) / equal)] += group
        before += cost
    return list(filter(None, found))
