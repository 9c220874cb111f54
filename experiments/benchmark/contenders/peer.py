"""What the peers have in common: the loop over batches, padding, steering vectors and pooling."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lab
from experiments.benchmark.setups import PAD
from experiments.benchmark.works import Row, Work
from lab.hooks import noise


class Peer:
    def __init__(self, hf: Any) -> None:
        self.device = hf.device
        self.dtype = hf.dtype
        self.width = hf.config.hidden_size
        self.depth = hf.config.num_hidden_layers

    def generate(self, rows: list[Row], ids: Tensor, **options: Any) -> Tensor:
        """Return the prompts and their new tokens. `options` are those of transformers' `generate`."""
        raise NotImplementedError

    def capture(self, ids: Tensor, shares: Tensor) -> list[Tensor]:
        """Return each block's output, after `pool`."""
        raise NotImplementedError

    @torch.inference_mode()
    def run(self, work: Work, batches: list[list[int]]) -> np.ndarray:
        outputs = [self._run_batch([work.rows[number] for number in batch], work.new_tokens) for batch in batches]
        original_order = np.argsort(np.concatenate(batches))
        return torch.cat(outputs).cpu().numpy()[original_order]

    def addends(self, rows: list[Row]) -> dict[int, Tensor]:
        """Give what to add at each edited layer, as [rows, 1, width], with zeros for the rows edited elsewhere."""
        by_layer: dict[int, Tensor] = {}
        for number, (_, edit, _) in enumerate(rows):
            if isinstance(edit, lab.Steer):
                vector = torch.as_tensor(edit.vector) * edit.scale
            else:
                assert isinstance(edit, lab.ActivationNoise) and edit.norm is not None
                vector = noise.random_vector(edit.seed, edit.layer, self.width, edit.alpha * edit.norm)
            if edit.layer not in by_layer:
                by_layer[edit.layer] = torch.zeros(len(rows), 1, self.width)
            by_layer[edit.layer][number] = vector
        return {layer: by_layer[layer].to(self.device, self.dtype) for layer in sorted(by_layer)}

    def _run_batch(self, rows: list[Row], new_tokens: int) -> Tensor:
        # Padding on the right needs no mask under causal attention, which lets SDPA take its fastest kernel.
        side = "left" if new_tokens else "right"
        prompts = [torch.tensor(row.ids) for row in rows]
        ids = pad_sequence(prompts, batch_first=True, padding_value=PAD, padding_side=side).to(self.device)
        mask = (ids != PAD).long()
        if not new_tokens:
            return torch.stack(self.capture(ids, mask / mask.sum(dim=1, keepdim=True)), dim=1)
        output = self.generate(rows, ids, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False)
        return output[:, ids.shape[1] :]


def pool(hidden: Tensor, shares: Tensor) -> Tensor:
    """Average each row in float32. `shares` is 1 / length for a row's tokens, and 0 for its padding."""
    return (shares[:, None] @ hidden.float())[:, 0]
