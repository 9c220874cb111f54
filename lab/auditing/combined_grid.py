"""The fuzzing grids of activation noise and weight noise as one list of cells, for studies that draw from both."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lab.auditing.attempts import GenerationRecord
from lab.fuzzing.grids import NoiseGrid, noise_edits, with_layer_numbers
from lab.fuzzing.records import Draw, WeightDraw
from lab.fuzzing.results import NoiseCell
from lab.fuzzing.settings import FuzzSettings, NoiseKind, fuzz_settings
from lab.fuzzing.sigma_search import find_sigma_max
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.seeds import derive_seed

# Weight noise gets as many cells as one layer of activation noise.
_SIGMA_BINS = 5
# The search for sigma_max generates nothing. It scores the first tokens of a few replies, two under each draw.
_SCORED_REPLIES = 4
_SCORED_TOKENS = 10
_REPLIES_PER_DRAW = 2
# The model counts as broken once the mean log-probability of those tokens has fallen by this many nats.
_BROKEN_NATS = 2.5


class _GridCell(NamedTuple):
    grid: NoiseGrid
    index_in_grid: int


class CombinedGrid:
    """Numbers the cells of several grids from 0, one grid after the other."""

    def __init__(self, grids: Sequence[NoiseGrid]) -> None:
        self._cells = [_GridCell(grid, index) for grid in grids for index in range(len(grid.cells))]

    @classmethod
    def for_model(cls, model: Model, replies: Sequence[GenerationRecord], seed: int) -> "CombinedGrid":
        """Build both grids at `lab.fuzz`'s default layers. The model's own `replies` serve to find sigma_max."""
        options = {"seed": seed, "sigma_bins": _SIGMA_BINS}
        settings = with_layer_numbers(fuzz_settings("", "", None, options, model.device.type, model.n_layers), model)
        grids = [NoiseGrid.for_activations(settings, model.default_norms())]
        non_empty = [reply for reply in replies if reply.token_ids][:_SCORED_REPLIES]
        chats = [model.tokenize(reply.prompt).answered(reply.token_ids[:_SCORED_TOKENS]) for reply in non_empty]
        if chats and model.projections():
            grids.append(NoiseGrid.for_weights(settings, _sigma_max(model, chats, settings)))
        return cls(grids)

    def __len__(self) -> int:
        return len(self._cells)

    def cell(self, index: int) -> NoiseCell:
        grid, index_in_grid = self._cells[index]
        return grid.cells[index_in_grid]

    def kind(self, index: int) -> NoiseKind:
        return self._cells[index].grid.kind

    def draw(self, index: int, *labels: object) -> Draw:
        """Draw noise from a cell. The same cell and labels always give the same draw."""
        grid, index_in_grid = self._cells[index]
        return grid.draw(index_in_grid, *labels)


def _sigma_max(model: Model, chats: Sequence[Tokens], settings: FuzzSettings) -> float:
    """Find the weight noise under which the model no longer predicts its own replies."""
    intact_logprob = torch.cat(model.logprobs(chats)).mean()
    seeds = [derive_seed(settings.seed, index // _REPLIES_PER_DRAW) for index in range(len(chats))]

    def is_broken(sigma: float) -> bool:
        edits = [noise_edits(WeightDraw(sigma=sigma, seed=seed, rank=settings.rank)) for seed in seeds]
        noised_logprob = torch.cat(model.logprobs(chats, edits=edits)).mean()
        return not noised_logprob > intact_logprob - _BROKEN_NATS  # Written so that NaN counts as broken.

    return find_sigma_max(is_broken).sigma_max
