"""The padded path: plain batches under stock attention, for any model that transformers can generate from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.rows import Ints, Layout
from lab.hooks.engine.stream_edits import to_device_of


@dataclass(frozen=True)
class Padded:
    attention: str
    may_pad: bool = True
    """False for models that padding leaks into. Only rows of equal length then share a batch."""

    def read(self, batch: Batch, depth: int) -> None:
        with _rotary_reset(batch):
            batch.visit(("residual", depth - 1), batch.run_to(depth - 1, **_right_padded(batch)))

    def logits(self, batch: Batch, rows: Ints, positions: Ints) -> tuple[Tensor, Tensor]:
        with _rotary_reset(batch):
            logits = batch.run_for_logits(rows * batch.ids.shape[1] + positions, **_right_padded(batch))
        return logits, to_device_of(logits, np.arange(len(rows)))

    def generate(self, batch: Batch, decoding: Decoding) -> None:
        """Transformers keeps the cache, whatever its kind. The tokens are ours to choose."""
        model, (n_rows, width) = batch.anatomy.model, batch.ids.shape
        positions = np.arange(width) - (width - batch.lengths)[:, None]
        ids = np.take_along_axis(batch.ids, positions.clip(min=0), axis=1)

        def lay_out(_module: nn.Module, _args: Any, inputs: dict[str, Any]) -> None:
            # Some models drop their cache midway and run the whole sequence again.
            count, ends = inputs["input_ids"].shape[1], batch.lengths + decoding.step
            fed = np.full((n_rows, count), -1)
            fed[decoding.live] = (ends[decoding.live, None] + np.arange(-count, 0)).clip(min=-1)
            first_new = ends - 1 if decoding.step else None
            batch.layout = Layout(np.repeat(np.arange(n_rows), count), fed.ravel(), first_new=first_new)
            if "logits_to_keep" in inputs:
                # Asked for one token's logits, Gemma 4 runs its upper blocks on that token alone. An index is no
                # way out, as accelerate moves it to the first GPU. So we ask for all, and cut them at the head.
                inputs["logits_to_keep"] = 0

        def choose(_ids: Tensor, logits: Tensor) -> Tensor:
            decoding.advance(logits[to_device_of(logits, decoding.live)])
            chosen = torch.zeros_like(logits)
            if len(decoding.live):
                chosen[to_device_of(logits, decoding.live), to_device_of(logits, decoding.newest)] = 1.0
            return chosen

        def finished(so_far: Tensor, _logits: Any, **_: Any) -> Tensor:
            return torch.full((n_rows,), not len(decoding.live), device=so_far.device)

        defaults = model.generation_config
        try:
            model.generation_config = GenerationConfig(max_new_tokens=decoding.passes, do_sample=False, use_cache=True)
            with (
                _rotary_reset(batch),
                model.register_forward_pre_hook(lay_out, with_kwargs=True),
                model.get_output_embeddings().register_forward_pre_hook(_keep_last_token),
            ):
                model.generate(
                    **_inputs(batch, ids, positions), logits_processor=[choose], stopping_criteria=[finished]
                )
        finally:
            model.generation_config = defaults


def _keep_last_token(_head: nn.Module, args: Any) -> Any:
    return (args[0][:, -1:], *args[1:])


def _right_padded(batch: Batch) -> dict[str, Tensor]:
    n_rows, width = batch.ids.shape
    positions = np.where(np.arange(width) < batch.lengths[:, None], np.arange(width), -1)
    batch.layout = Layout(np.repeat(np.arange(n_rows), width), positions.ravel())
    return _inputs(batch, batch.ids, positions)


def _inputs(batch: Batch, ids: Ints, positions: Ints) -> dict[str, Tensor]:
    """The mask comes from the lengths, never from a pad id, which may also be a real token."""
    input_ids, mask = torch.from_numpy(np.stack([ids, positions >= 0])).to(batch.anatomy.device)
    return {"input_ids": input_ids, "attention_mask": mask}


@contextmanager
def _rotary_reset(batch: Batch) -> Iterator[None]:
    """Dynamic rotary scaling remembers the longest sequence so far. A row must neither meet nor leave that state."""
    modules = batch.anatomy.model.modules() if batch.anatomy.batch_safe_length is not None else ()
    dynamic = [module for module in modules if "dynamic" in str(getattr(module, "rope_type", ""))]

    def reset() -> None:
        for module in dynamic:
            start = torch.zeros(1, 1, device=batch.anatomy.device)
            kinds = module.rope_type
            for arguments in [(kind,) for kind in kinds] if isinstance(kinds, dict) else [()]:
                module.forward(start, start.long(), *arguments)

    reset()
    try:
        yield
    finally:
        reset()
