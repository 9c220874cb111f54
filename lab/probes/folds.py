"""Splits labelled examples into cross-validation folds, and shuffles their labels for the permutation test."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lab.errors import InputError
from lab.files.cells import as_label
from lab.seeds import seeded_rng
from lab.stats.arrays import Bools, Ints

N_FOLDS = 5
# The shuffled labels and their scores are held in memory for all examples at once.
MAX_EXAMPLES = 20_000
# What `_label_mix` gives for a group or a pair that holds both labels.
_MIXED = 1


class FoldPlan:
    """The label, group, pair and fold of each example.

    A group holds examples that are too alike to be split between training and testing. A pair holds examples that
    differ mainly in their label. A pair never spans two folds either, so it merges the groups of its examples.
    An example whose group or pair is None stands alone.
    """

    def __init__(self, labels: Sequence[Any], groups: Any = None, pairs: Any = None, seed: int = 0) -> None:
        n_examples = len(labels)
        if n_examples > MAX_EXAMPLES:
            raise InputError(f"the probe suite takes at most {MAX_EXAMPLES:,} rows, not {n_examples:,}")
        self.seed = seed
        self.labels: Bools = np.array([as_label(label) for label in plain_list(labels)], bool)
        if len(set(self.labels)) < 2:
            raise InputError(f"all {n_examples} rows have the same label; a probe needs two classes, not one class")

        self.pairs = None if pairs is None else _numbered(pairs, n_examples, "pairs")
        if self.pairs is not None and not (_label_mix(self.pairs, self.labels) == _MIXED).any():
            raise InputError("no pair holds both labels; leave the pairs out, and they are drawn at random")
        self.groups = _numbered([None] * n_examples if groups is None else groups, n_examples, "groups")
        if self.pairs is not None:
            self.groups = _merge_by_pairs(self.groups, self.pairs)
        self._check_enough_groups()

        # The groups are dealt out in the order negative, mixed, positive, so that every fold gets both labels.
        label_mix = _label_mix(self.groups, self.labels)
        tie_breaks = seeded_rng("folds", seed).random(len(label_mix))
        dealing_order = np.lexsort([tie_breaks, label_mix])
        self._fold_of_group = np.argsort(dealing_order) % N_FOLDS
        self.folds: Ints = self._fold_of_group[self.groups]

    def shuffled(self, count: int) -> Bools:
        """Draw labellings [count, examples] that keep the data's structure, but have no link to the activations.

        In a pair with both labels, the examples swap labels at random. For all other examples, the groups of a fold
        swap their shares of positive labels, and each group puts its positive labels on random examples.
        """
        pairs = np.arange(len(self.labels)) if self.pairs is None else self.pairs
        is_unpaired = _label_mix(pairs, self.labels)[pairs] != _MIXED
        group_numbers, groups = np.unique(self.groups[is_unpaired], return_inverse=True)
        group_sizes = np.bincount(groups)
        positive_shares = np.bincount(groups, self.labels[is_unpaired]) / group_sizes
        group_starts = group_sizes.cumsum() - group_sizes
        position_in_group = np.argsort(np.argsort(groups, kind="stable")) - group_starts[groups]

        rng = seeded_rng("labels", self.seed)
        labellings: list[Bools] = []
        while len(labellings) < count:
            labels = _shuffle_within(self.labels, pairs, rng)
            expected_positives = _shuffle_within(positive_shares, self._fold_of_group[group_numbers], rng) * group_sizes
            # A fraction is rounded up with a chance equal to that fraction.
            n_positives = np.floor(expected_positives.round(9) + rng.random(len(group_sizes)))
            labels[is_unpaired] = _shuffle_within(position_in_group < n_positives[groups], groups, rng)
            # That rounding can leave a training set with only one label.
            folds_with_both_labels = set(self.folds[labels]) & set(self.folds[~labels])
            if len(folds_with_both_labels) > 1:
                labellings.append(labels)
        return np.array(labellings, bool).reshape(count, len(self.labels))

    def _check_enough_groups(self) -> None:
        for label in (False, True):
            count = len(set(self.groups[self.labels == label]))
            if count < N_FOLDS:
                raise InputError(
                    f"too few groups: label {label:d} occurs in {count}, and {N_FOLDS} folds need each label in "
                    f"{N_FOLDS}. Without a group column, the rows that share a question are one group"
                )


def plain_list(values: Any) -> list[Any]:
    """Convert to a list of Python values. A tensor's own elements would not hash by their value."""
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _shuffle_within(values: Any, blocks: Ints, rng: np.random.Generator) -> Any:
    """Shuffle the values among the positions that have the same block number."""
    shuffled = np.empty_like(values)
    random_order_by_block = np.lexsort([rng.random(len(blocks)), blocks])
    shuffled[np.argsort(blocks, kind="stable")] = values[random_order_by_block]
    return shuffled


def _label_mix(groups: Ints, labels: Bools) -> Ints:
    """Give 0 for each group with only negative examples, 1 for one with both labels, and 2 for only positive ones."""
    positive_share = np.bincount(groups, labels) / np.bincount(groups)
    return (positive_share > 0).astype(np.int64) + (positive_share == 1)


def _numbered(names: Any, n_examples: int, what: str) -> Ints:
    """Give equal names the same number, and each None a number of its own."""
    if len(names) != n_examples:
        raise InputError(f"there are {n_examples} labels but {len(names)} {what}")
    keys = [object() if name is None else name for name in plain_list(names)]
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _merge_by_pairs(groups: Ints, pairs: Ints) -> Ints:
    """Merge the groups that a pair links, and number the merged groups from 0."""
    # In this graph the groups are the first nodes and the pairs the rest. Each example links its group to its pair.
    size = len(groups)
    links = coo_array((np.ones(size), (groups, size + pairs)), shape=(2 * size, 2 * size))
    _, component_of_node = connected_components(links, directed=False)
    _, merged_groups = np.unique(component_of_node[groups], return_inverse=True)
    return merged_groups
