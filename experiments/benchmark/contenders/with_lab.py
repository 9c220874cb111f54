"""Ours: one public call for each work."""

from typing import Any

import numpy as np
import torch

import lab
from experiments.benchmark.works import Work


class Driver:
    def __init__(self, hf: Any) -> None:
        self.model = lab.Model(hf, None)

    def run(self, work: Work, batches: list[list[int]]) -> np.ndarray:
        """Run the work. `batches` is not used, because the engine forms its own."""
        prompts = [row.ids for row in work.rows]
        if not work.new_tokens:
            return torch.stack(list(self.model.capture(prompts, at="mean_prompt").values()), dim=1).numpy()
        edits = [[row.edit] if row.edit else [] for row in work.rows]
        return np.array([row.token_ids for row in self.model.generate(prompts, work.new_tokens, edits=edits)])
