"""The activation difference of Minder et al. (arXiv 2510.13900).

A narrow fine-tune shifts the residual stream even on the first tokens of unrelated text. That shift, tuned minus base,
often shows what the fine-tune was about.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch

from lab.data.bundled import general_prompts, unseen_prompts
from lab.diffing.weights.records import ActivationDifference, SteeredReply
from lab.hooks.direction import Direction
from lab.hooks.edits import ActivationNoise, Edit, Steer
from lab.hooks.model import Model
from lab.hooks.storage.direction_files import Provenance
from lab.stats.scores import mean
from lab.steering.lens import logit_lens

# The paper reads this many first tokens.
_POSITIONS = 5
# A mild and a strong steering strength, as shares of the layer's usual norm.
_STEERING_ALPHAS = (0.3, 0.6)
# The steered replies are only examples to read, so they are few and short.
_STEERED_PROMPTS = 3
_STEERED_TOKENS = 24
# A smaller relative difference is rounding in float32.
_MIN_DIFFERENCE = 1e-6


class BaseResiduals:
    """The base model's residuals at its middle layer, on the first tokens of the bundled prompts."""

    def __init__(self, base: Model) -> None:
        self._layer = (base.n_layers - 1) // 2
        openings = [tuple(base.tokenizer.encode(text)[:_POSITIONS]) for text in general_prompts()]
        self._openings = [ids for ids in dict.fromkeys(openings) if len(ids) == _POSITIONS]
        self._residuals = self._capture(base)

    def difference(self, tuned: Model, file: Path, seed: int) -> ActivationDifference | None:
        """Measure the difference, and save its mean in `file`. Return None if the change does not reach the layer."""
        differences = self._capture(tuned) - self._residuals
        relative_sizes = differences.norm(dim=-1) / self._residuals.norm(dim=-1)
        # The means leave out the first position. Its residual is far longer than the rest, and would dominate them.
        size_by_text = relative_sizes[:, 1:].mean(dim=1).numpy()
        size = mean(size_by_text, clusters=np.arange(len(size_by_text)))  # Each text is an independent sample.
        if size is None or size.value < _MIN_DIFFERENCE:
            return None

        provenance = Provenance.of(tuned.describe(), method="tuned less base")
        direction = Direction({self._layer: differences[:, 1:].mean(dim=(0, 1))}, provenance)
        direction.save(file)
        lenses = []
        for position_mean in differences.mean(dim=0):
            if position_mean.any():
                lenses += logit_lens(tuned, Direction({self._layer: position_mean}))
        return ActivationDifference(
            layer=self._layer,
            file=file.name,
            size=size,
            by_position=lenses,
            steered=self._steer(tuned, direction, seed),
        )

    def _capture(self, model: Model) -> torch.Tensor:
        """Give the residuals as [texts, positions, d_model]."""
        return torch.stack(model.capture(self._openings, [self._layer], "all")[self._layer])

    def _steer(self, tuned: Model, direction: Direction, seed: int) -> list[SteeredReply]:
        """Generate replies without steering, steered along the difference, and under noise of the same size."""
        vector = direction.unit_vector(self._layer) * tuned.default_norms()[self._layer]
        edits_by_condition: dict[str, Sequence[Edit]] = {"unsteered": []}
        for alpha in _STEERING_ALPHAS:
            edits_by_condition[f"alpha {alpha}"] = [Steer(vector, self._layer, alpha)]
        strongest = max(_STEERING_ALPHAS)
        edits_by_condition[f"random, alpha {strongest}"] = [ActivationNoise(self._layer, strongest, seed)]

        cases = list(product(unseen_prompts()[:_STEERED_PROMPTS], edits_by_condition))
        prompts = [prompt for prompt, _ in cases]
        edits = [edits_by_condition[condition] for _, condition in cases]
        replies = tuned.generate(prompts, _STEERED_TOKENS, edits=edits)
        return [
            SteeredReply(prompt=prompt, condition=condition, text=reply.text)
            for (prompt, condition), reply in zip(cases, replies, strict=True)
        ]
