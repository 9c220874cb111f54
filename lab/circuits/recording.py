"""One run of the model for each pair and cell, and the activations that those runs are patched with."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from lab.circuits.pairs import AlignedPair, TokenLinks
from lab.circuits.settings import PatchSite
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Patch
from lab.hooks.model import Model


class PatchedRow(NamedTuple):
    """One batch item: a pair's base prompt, with one cell patched."""

    pair: AlignedPair
    cell_number: int
    layer: int
    links: TokenLinks
    head: int | None

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(link.base for link in self.links)

    @property
    def affected(self) -> tuple[int, ...]:
        """The first patched position, and all that follow it."""
        return tuple(range(self.positions[0], len(self.pair.base.ids)))


class Recording:
    """The unpatched activations at one site, of prompts that are given by pair number."""

    def __init__(self, model: Model, prompts: Mapping[int, Tokens], site: PatchSite, layers: Sequence[int]) -> None:
        self._site = site
        self._index_of_pair = {number: index for index, number in enumerate(prompts)}
        self._activations = model.capture(list(prompts.values()), layers, "all", site=site)
        self._selections: dict[tuple[int, int, tuple[int, ...]], Tensor] = {}

    def select(self, pair: AlignedPair, layer: int, positions: tuple[int, ...]) -> Tensor:
        """Give a pair's activations at some positions. A repeat gets the same tensor, so the model checks it once."""
        key = (pair.number, layer, positions)
        if key not in self._selections:
            prompt_activations = self._activations[layer][self._index_of_pair[pair.number]]
            self._selections[key] = prompt_activations[list(positions)]
        return self._selections[key]

    def forget_selections(self) -> None:
        self._selections.clear()

    def transplant(self, row: PatchedRow) -> Patch:
        """Give the edit that puts these activations into the row's cell."""
        values = self.select(row.pair, row.layer, tuple(link.source for link in row.links))
        return Patch(values, row.layer, row.positions, self._site, units=None if row.head is None else [row.head])
