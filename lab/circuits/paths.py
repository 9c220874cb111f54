"""Path patching: a sender's change travels along the residual stream alone, and reaches only the receivers named.

Every attention and MLP between the sender and the receivers is frozen at its unpatched output. For the logits, that is
the whole method. For heads, the receivers' inputs are recorded in that run, and a second run is patched with them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, get_args

from lab.circuits.grid import SiteLayers, at_last_token
from lab.circuits.pairs import AlignedPair, TokenLinks
from lab.circuits.recording import PatchedRow, Recording
from lab.circuits.settings import PatchSite, Receiver
from lab.errors import InputError
from lab.hooks.edits import Patch
from lab.hooks.model import Model

_SITE_ORDER = get_args(PatchSite)
_SUBLAYERS: tuple[PatchSite, ...] = ("attention", "mlp")
# The receivers' inputs are recorded for this many tokens at a time, with all their heads.
_MAX_RECORDED_TOKENS = 4096

Frozen = dict[PatchSite, Recording]
"""The unpatched outputs of the attentions and of the MLPs, by site."""


class DirectPath:
    """Restricts a patch at the sender's site to the direct path to the logits, or to some heads' inputs."""

    def __init__(self, model: Model, sender: SiteLayers, to: Literal["logits"] | Sequence[Receiver]) -> None:
        self._model = model
        self._sender = sender.name
        self._receivers = {} if to == "logits" else _receivers_by_site(model, to)
        # The path ends where this layer begins.
        receiver_layers = [layer for heads_by_layer in self._receivers.values() for layer in heads_by_layer]
        self._end = max(receiver_layers, default=model.n_layers)
        lowest = min(sender.layers)
        if self._receivers and not self._precedes(lowest, self._end, "query"):
            raise InputError(f"no sender comes before the receivers, of which the highest is in layer {self._end}")
        self._between = [SiteLayers(model, name, self._frozen_layers(lowest, name)) for name in _SUBLAYERS]
        for site in self._between:
            if site.missing:
                reason = next(iter(site.missing.values()))
                raise InputError(f"path patching has to freeze every attention and MLP after a sender, but {reason}")

    @property
    def entries_per_token(self) -> int:
        return sum(site.entries_per_token for site in self._between)

    def links_that_arrive(self, pair: AlignedPair, layer: int, links: TokenLinks) -> TokenLinks:
        """Leave out the tokens of a sender from which no direct path leads to a receiver."""
        if self._receivers:
            return links if self._precedes(layer, self._end, "query") else ()
        # Only the sender's own attention can still carry a change to the last token.
        return links if self._sender in ("key", "value") else at_last_token(pair, links)

    def record(self, pairs: Sequence[AlignedPair]) -> Frozen:
        """Record the unpatched outputs at which the attentions and MLPs on the way will be frozen."""
        prompts = {pair.number: pair.base for pair in pairs}
        sites = [site for site in self._between if site.layers]
        return {site.name: Recording(self._model, prompts, site.name, site.layers) for site in sites}

    def restrict(self, rows: Sequence[PatchedRow], edits: list[list[Patch]], frozen: Frozen) -> list[list[Patch]]:
        """Turn each row's patch of its sender into edits that let only the direct path carry the change."""
        edits = [row_edits + self._freezes(row, frozen) for row, row_edits in zip(rows, edits, strict=True)]
        if not self._receivers:
            return edits
        size = max(_MAX_RECORDED_TOKENS // max(len(row.pair.base.ids) for row in rows), 1)
        received = []
        for start in range(0, len(rows), size):
            received += self._receiver_patches(rows[start : start + size], edits[start : start + size])
        return received

    def _freezes(self, row: PatchedRow, frozen: Frozen) -> list[Patch]:
        """Give the edits that hold every attention and MLP after the row's sender at its unpatched output."""
        affected = row.affected
        return [
            Patch(recording.select(row.pair, layer, affected), layer, affected, site)
            for site, recording in frozen.items()
            for layer in self._frozen_layers(row.layer, site)
        ]

    def _receiver_patches(self, rows: Sequence[PatchedRow], edits: list[list[Patch]]) -> list[list[Patch]]:
        """Run the rows with their edits, and give for each row the patches that carry only its receivers' inputs."""
        patches: list[list[Patch]] = [[] for _ in rows]
        prompts = [row.pair.base for row in rows]
        for site, heads_by_layer in self._receivers.items():
            inputs = self._model.capture(prompts, list(heads_by_layer), "all", edits, site)
            for layer, heads in heads_by_layer.items():
                for row, values, row_patches in zip(rows, inputs[layer], patches, strict=True):
                    if self._precedes(row.layer, layer, "query"):
                        received = values[row.affected[0] :, heads]
                        row_patches.append(Patch(received, layer, row.affected, site, units=heads))
        return patches

    def _frozen_layers(self, sender_layer: int, site: str) -> list[int]:
        return [layer for layer in range(self._end) if self._precedes(sender_layer, layer, _first_site_of(site))]

    def _precedes(self, sender_layer: int, layer: int, site: str) -> bool:
        """Tell whether the sender has written to the stream by the time that this site of this layer reads it."""
        return (sender_layer, _SITE_ORDER.index(self._sender)) < (layer, _SITE_ORDER.index(site))


def _first_site_of(sublayer: str) -> str:
    return "query" if sublayer == "attention" else "neuron"


def _receivers_by_site(model: Model, receivers: Sequence[Receiver]) -> dict[Any, dict[int, list[int]]]:
    """Give the receiving heads by site, and then by layer."""
    if not receivers:
        raise InputError('to is empty; name "logits" or at least one receiver')
    heads: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for layer, head, site in receivers:
        n_heads = model.site_shape(site, layer)[0]
        if not 0 <= head < n_heads:
            raise InputError(f"there is no receiver {layer}.{head}: that layer has {site} heads 0 to {n_heads - 1}")
        layer_heads = heads[site][layer % model.n_layers]
        if head not in layer_heads:
            layer_heads.append(head)
    return heads
