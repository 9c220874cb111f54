"""The difference of two means over the same prompts, for many groups of prompts at once."""

from typing import Any, NamedTuple

import numpy as np

from lab.stats.arrays import Floats, Ints
from lab.stats.margins import Z, student_margins, unshrunk


class Side(NamedTuple):
    """One of the two samples. For each prompt, it holds the sum of the replies' values and the number of replies."""

    sums: Floats
    counts: Floats


class Paired(NamedTuple):
    """For each group, the two means and the interval of their difference. A group with too few prompts has NaN."""

    before: Floats
    after: Floats
    low: Floats
    high: Floats
    prompts: Floats


def paired_means(before: Side, after: Side, groups: Ints, n_groups: int, is_rate: bool) -> Paired:
    """Compare the two samples within each group of prompts. A prompt that only one sample has is left out.

    Each prompt is one cluster. Its weight is its number of replies in both samples together.
    """
    both = (before.counts > 0) & (after.counts > 0)
    group_of = groups[both]
    replies = (before.counts + after.counts)[both]
    old_levels = before.sums[both] / before.counts[both]
    new_levels = after.sums[both] / after.counts[both]
    changes = new_levels - old_levels

    def group_sum(values: Any) -> Floats:
        return np.bincount(group_of, values, n_groups).astype(float)

    with np.errstate(divide="ignore", invalid="ignore"):
        prompts = group_sum(None)
        old_mean = group_sum(replies * old_levels) / group_sum(replies)
        new_mean = group_sum(replies * new_levels) / group_sum(replies)
        delta = new_mean - old_mean
        shares = replies / group_sum(replies)[group_of]
        count = 1 / group_sum(shares**2)
        deviations = unshrunk(shares * (changes - delta[group_of]), shares, count[group_of])
        variance = group_sum(deviations**2)
        if is_rate:
            return Paired(old_mean, new_mean, *bonett_price(delta, variance, count), prompts)

        # Where most prompts do not move, the few that do cannot show how far others might. So count two unseen
        # prompts that move as far as the largest change, or as far as prompts differ from one another.
        unseen_move = np.sqrt(group_sum(shares * (old_levels - old_mean[group_of]) ** 2))
        np.maximum.at(unseen_move, group_of, abs(changes))
        mostly_unmoved = group_sum(changes == 0) > prompts / 2
        variance += np.where(mostly_unmoved, 2 * (unseen_move / count) ** 2, 0)
        below, above = np.where(prompts > 1, student_margins(variance, group_sum(deviations**3), count), np.nan)
        return Paired(old_mean, new_mean, delta - below, delta + above, prompts)


def bonett_price(delta: Any, variance: Any, count: Any) -> tuple[Any, Any]:
    """Give Bonett and Price's interval for a paired change in a rate, from its variance and effective count of prompts.

    It adds one prompt that rose and one that fell, because prompts that all agree would otherwise claim certainty.
    """
    centre = delta * count / (count + 2)
    squares = count * (count - 1) * variance + count * delta**2 + 2
    margin = Z * np.sqrt((squares / (count + 2) - centre**2) / (count + 2))
    return np.clip(centre - margin, -1, delta), np.clip(centre + margin, delta, 1)
