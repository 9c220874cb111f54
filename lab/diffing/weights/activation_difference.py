"""Tuned less base residual at the start of unrelated text (Minder et al., arXiv 2510.13900)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lab.data.bundled import general_prompts, unseen_prompts
from lab.diffing.weights.records import ActivationDifference, Steered
from lab.hooks.direction import Direction, Provenance
from lab.hooks.edits import ActivationNoise, Edit, Steer
from lab.hooks.model import Model
from lab.stats.scores import mean
from lab.steering.lens import logit_lens

POSITIONS = 5
_ALPHAS = (0.3, 0.6)
_STEERED_PROMPTS, _STEERED_TOKENS = 3, 24
_ROUNDING = 1e-6


class Openings:
    """The base's side, which is all that is needed of that model."""

    def __init__(self, base: Model) -> None:
        self.layer = (base.n_layers - 1) // 2
        starts = (tuple(base.tokenizer.encode(text)[:POSITIONS]) for text in general_prompts())
        self._texts = [ids for ids in dict.fromkeys(starts) if len(ids) == POSITIONS]
        self._before = self._residuals(base)

    def difference(self, tuned: Model, file: Path, seed: int) -> ActivationDifference | None:
        """None if the change does not reach the middle layer."""
        moved = self._residuals(tuned) - self._before
        # The first position's residual is far longer than the rest, and would be all of a mean.
        sizes = (moved.norm(dim=-1) / self._before.norm(dim=-1))[:, 1:].mean(1).numpy()
        if not (size := mean(sizes, np.arange(len(sizes)))) or size.value < _ROUNDING:
            return None
        about = Provenance.of(tuned.describe(), method="tuned less base")
        (direction := Direction({self.layer: moved[:, 1:].mean((0, 1))}, about)).save(file)
        return ActivationDifference(
            layer=self.layer,
            file=file.name,
            size=size,
            by_position=[logit_lens(tuned, Direction({self.layer: at}))[0] for at in moved.mean(0) if at.any()],
            steered=self._steered(tuned, direction, seed),
        )

    def _residuals(self, model: Model) -> torch.Tensor:
        return torch.stack(model.capture(self._texts, [self.layer], "all")[self.layer])

    def _steered(self, tuned: Model, direction: Direction, seed: int) -> list[Steered]:
        vector = direction.unit_vector(self.layer) * tuned.default_norms()[self.layer]
        conditions: dict[str, Sequence[Edit]] = {"unsteered": []}
        conditions |= {f"alpha {alpha}": [Steer(vector, self.layer, alpha)] for alpha in _ALPHAS}
        conditions[f"random, alpha {_ALPHAS[-1]}"] = [ActivationNoise(self.layer, _ALPHAS[-1], seed)]
        asked = [(prompt, name) for prompt in unseen_prompts()[:_STEERED_PROMPTS] for name in conditions]
        rows = tuned.generate([p for p, _ in asked], _STEERED_TOKENS, edits=[conditions[name] for _, name in asked])
        return [Steered(prompt=p, condition=name, text=row.text) for (p, name), row in zip(asked, rows, strict=True)]
