"""Both grids of noise as one list of cells, for studies that need no more than a draw from each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lab.fuzzing.grids import Grid, weight_draw
from lab.fuzzing.records import Draw
from lab.fuzzing.results import Cell
from lab.fuzzing.sampler import noise_edits
from lab.fuzzing.settings import fuzz_settings
from lab.fuzzing.sigma_search import find_sigma_max
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.seeds import derive_seed

_SIGMA_BINS, _SIGMA_CHATS, _SIGMA_TOKENS = 5, 4, 10
_BROKEN_NATS = 2.5


@dataclass(frozen=True)
class Cells:
    places: list[tuple[Grid, int]]

    @classmethod
    def of(cls, model: Model, chats: Sequence[Tokens], seed: int, layers: Sequence[int] | None = None) -> "Cells":
        """The activation grid is that of `lab.fuzz`. `chats` end in the model's own replies, and size both grids."""
        options = {"layers": layers, "seed": seed, "sigma_bins": _SIGMA_BINS}
        settings = fuzz_settings("", "", None, options, model.device.type, model.n_layers)
        settings = settings.model_copy(update={"layers": sorted(set(map(model.layer_number, settings.layers)))})
        grids = [Grid.of_activations(settings, model.default_norms())]
        scored = [chat.answered(chat.reply[:_SIGMA_TOKENS]) for chat in chats if chat.reply][:_SIGMA_CHATS]
        if scored and model.projections():
            intact = torch.cat(model.logprobs(scored)).mean()

            def is_broken(sigma: float) -> bool:
                draws = [weight_draw(settings, sigma, derive_seed(seed, row // 2)) for row in range(len(scored))]
                noised = torch.cat(model.logprobs(scored, edits=list(map(noise_edits, draws)))).mean()
                return not noised > intact - _BROKEN_NATS

            grids.append(Grid.of_weights(settings, find_sigma_max(is_broken)[0]))
        return cls([(grid, index) for grid in grids for index in range(len(grid.cells))])

    def __len__(self) -> int:
        return len(self.places)

    def cell(self, number: int) -> Cell:
        grid, index = self.places[number]
        return grid.cells[index]

    def draw(self, number: int, *labels: object) -> Draw:
        grid, index = self.places[number]
        return grid.draw(index, *labels)

    def neighbours(self, number: int) -> list[int]:
        """One bin weaker or stronger, or the same bin at the next layer either way."""
        grid, index = self.places[number]
        bins = grid.settings.alpha_bins if grid.kind == "activation" else len(grid.cells)
        row, column = divmod(index, bins)
        near = [(row, column - 1), (row, column + 1), (row - 1, column), (row + 1, column)]
        inside = [r * bins + c for r, c in near if 0 <= c < bins and 0 <= r < len(grid.cells) // bins]
        return [number - index + other for other in inside]
