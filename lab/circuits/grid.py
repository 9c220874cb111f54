"""The cells of a patching grid, and the tokens that each of them patches."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lab.circuits.pairs import AlignedPair, TokenLinks
from lab.circuits.settings import HEAD_SITES, PatchSite
from lab.errors import InputError
from lab.hooks.model import Model

# The activations that are held at once: 64 MB of float32, or one prompt's if that is more.
_MAX_ENTRIES = 2**24
# A run is saved, and its progress bar moves, after about this many passes of one prompt through the model.
_MAX_ROWS_PER_GROUP = 2048
_MAX_PROMPTS_AT_ONCE = 64
# In the last layer, nothing that mixes tokens comes after these sites.
_FINAL_SITES = ("neuron", "mlp", "residual")


class CellIndex(NamedTuple):
    """A layer, and the number of a head, of a token position or of a span."""

    layer: int
    column: int


class SiteLayers:
    """One site of a model, in those of the wanted layers that have it."""

    def __init__(self, model: Model, name: PatchSite, layers: Sequence[int]) -> None:
        self.name = name
        self.shapes: dict[int, tuple[int, ...]] = {}
        self.missing: dict[int, str] = {}
        """The reason for each layer that lacks the site."""
        for layer in layers:
            try:
                self.shapes[layer] = model.site_shape(name, layer)
            except InputError as error:
                self.missing[layer] = str(error)

    @property
    def layers(self) -> list[int]:
        return list(self.shapes)

    @property
    def entries_per_token(self) -> int:
        """How many numbers one token's activations take at this site, over all its layers."""
        return sum(map(math.prod, self.shapes.values()))

    def describe_missing(self) -> str:
        noun = "layers" if len(self.missing) > 1 else "layer"
        return f"The {self.name} site is missing in {noun} {', '.join(map(str, self.missing))}"


class PatchGrid:
    """The cells to patch: layers by heads at a site that has heads, and layers by positions or spans at any other."""

    def __init__(self, model: Model, site: SiteLayers, pairs: Sequence[AlignedPair]) -> None:
        if not site.shapes:
            raise InputError(next(iter(site.missing.values())))
        self.site = site
        self.by_head = site.name in HEAD_SITES
        self._last_layer = model.n_layers - 1
        widths = {layer: shape[0] if self.by_head else len(pairs[0].columns) for layer, shape in site.shapes.items()}
        self.n_columns = max(widths.values())
        self.cells = [CellIndex(layer, column) for layer, width in widths.items() for column in range(width)]

    def links(self, pair: AlignedPair, cell: CellIndex) -> TokenLinks:
        """Give the tokens that this cell patches in this pair, without those that cannot change the metric."""
        if self.by_head:
            # A head is patched at the tokens of all columns. Spans may overlap, and each position is patched once.
            by_position = {link.base: link for column in pair.columns for link in column}
            return tuple(sorted(by_position.values()))
        if cell.layer == self._last_layer and self.site.name in _FINAL_SITES:
            return at_last_token(pair, pair.columns[cell.column])
        return pair.columns[cell.column]


def at_last_token(pair: AlignedPair, links: TokenLinks) -> TokenLinks:
    """Keep only the link to the base prompt's last token, where the metric is read."""
    return tuple(link for link in links if link.base == len(pair.base.ids) - 1)


def in_groups(
    pairs: Sequence[AlignedPair], entries_per_token: int, rows_per_pair: int = 1
) -> Iterator[Sequence[AlignedPair]]:
    """Cut the pairs into groups whose activations fit in a fixed amount of memory."""
    longest = max((len(tokens.ids) for pair in pairs for tokens in (pair.base, pair.source)), default=1)
    size = min(group_size(longest * entries_per_token), math.ceil(_MAX_ROWS_PER_GROUP / rows_per_pair))
    for start in range(0, len(pairs), size):
        yield pairs[start : start + size]


def group_size(entries_per_prompt: int) -> int:
    """Give the number of prompts whose activations may be held at once."""
    return min(max(_MAX_ENTRIES // entries_per_prompt, 1), _MAX_PROMPTS_AT_ONCE)
