"""The padded path: plain batches under stock attention, for any model that transformers can generate from."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lab.hooks.attention.shared_rows import sharing_rows
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints, Layout


@dataclass(frozen=True)
class Padded:
    """Runs a batch as a rectangle of padded rows, under the attention and the cache of transformers."""

    attention: str
    """Transformers' name for the model's stock attention."""
    may_pad: bool = True
    """False for models that padding leaks into. Only rows of equal length then share a batch."""
    may_batch: bool = True
    """False for models that mix the rows of a batch. Each row then runs alone."""
    fast_kernels: bool = False
    """Whether faster kernels take the place of some stock modules."""
    shares_rows: bool = False
    """Whether equal rows share the blocks below their edits."""

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """Prepare the model for the batch. The other methods are called inside this block."""
        sharing = sharing_rows(batch) if self.shares_rows else nullcontext()
        with sharing, batch.running(self.attention, self.fast_kernels):
            yield

    def read(self, batch: Batch, depth: int) -> None:
        """Run the first `depth` blocks, so that the batch's reader sees them."""
        with _fresh_rotary_state(batch):
            hidden = batch.run_to(depth - 1, **_pad_on_the_right(batch))
            batch.visit(("residual", depth - 1), hidden)

    def logits(self, batch: Batch, rows: Ints, positions: Ints) -> tuple[Tensor, Tensor]:
        """Give the logits of the tokens that are asked for, and an index into them for each one."""
        tokens = rows * batch.ids.shape[1] + positions
        with _fresh_rotary_state(batch):
            logits = batch.run_for_logits(tokens, **_pad_on_the_right(batch))
        return logits, to_device_of(logits, np.arange(len(rows)))

    def generate(self, batch: Batch, decoding: Decoding) -> None:
        """Have transformers run the loop and keep the cache, whatever its kind, while `decoding` picks the tokens."""
        model = batch.anatomy.model
        n_rows, width = batch.ids.shape
        left_padding = width - batch.lengths
        positions = np.arange(width) - left_padding[:, None]
        ids = np.take_along_axis(batch.ids, positions.clip(min=0), axis=1)

        def all_finished(ids_so_far: Tensor, _logits: Any, **_: Any) -> Tensor:
            return torch.full((n_rows,), not len(decoding.live), device=ids_so_far.device)

        user_config = model.generation_config
        try:
            model.generation_config = GenerationConfig(max_new_tokens=decoding.passes, do_sample=False, use_cache=True)
            with (
                _fresh_rotary_state(batch),
                model.register_forward_pre_hook(partial(_before_each_pass, batch, decoding), with_kwargs=True),
                model.get_output_embeddings().register_forward_pre_hook(_keep_last_token),
            ):
                model.generate(
                    **_model_inputs(batch, ids, positions),
                    logits_processor=[lambda _ids, logits: _force_our_choice(decoding, logits)],
                    stopping_criteria=[all_finished],
                )
        finally:
            model.generation_config = user_config


def _before_each_pass(batch: Batch, decoding: Decoding, _module: nn.Module, _args: Any, inputs: dict[str, Any]) -> None:
    """Tell the batch which tokens transformers is about to feed. Finished rows count as padding."""
    # This is not always 1 after the prefill: some models drop their cache midway, and run the whole sequence again.
    n_fed = inputs["input_ids"].shape[1]
    n_rows = len(batch.rows)
    row_ends = batch.lengths + decoding.step
    positions = np.full((n_rows, n_fed), -1)
    positions[decoding.live] = (row_ends[decoding.live, None] + np.arange(-n_fed, 0)).clip(min=-1)
    first_new = row_ends - 1 if decoding.step else None
    batch.layout = Layout(np.repeat(np.arange(n_rows), n_fed), positions.ravel(), first_new=first_new)
    if "logits_to_keep" in inputs:
        # Asked for one token's logits, Gemma 4 runs its upper blocks on that token alone. We cannot pass an index,
        # because accelerate moves it to the first GPU. So we ask for all tokens, and cut them at the head.
        inputs["logits_to_keep"] = 0


def _force_our_choice(decoding: Decoding, logits: Tensor) -> Tensor:
    """Pick the next tokens, and return one-hot scores from which transformers' greedy search takes the same ones."""
    decoding.advance(logits[to_device_of(logits, decoding.live)])
    one_hot = torch.zeros_like(logits)
    if len(decoding.live):
        one_hot[to_device_of(logits, decoding.live), to_device_of(logits, decoding.newest)] = 1.0
    return one_hot


def _keep_last_token(_head: nn.Module, args: Any) -> Any:
    return (args[0][:, -1:], *args[1:])


def _pad_on_the_right(batch: Batch) -> dict[str, Tensor]:
    """Set the batch's layout, and return the model's inputs."""
    n_rows, width = batch.ids.shape
    columns = np.arange(width)
    positions = np.where(columns < batch.lengths[:, None], columns, -1)
    batch.layout = Layout(np.repeat(np.arange(n_rows), width), positions.ravel())
    return _model_inputs(batch, batch.ids, positions)


def _model_inputs(batch: Batch, ids: Ints, positions: Ints) -> dict[str, Tensor]:
    # The mask comes from the positions and never from a pad id, which may also be a real token.
    input_ids, mask = torch.from_numpy(np.stack([ids, positions >= 0])).to(batch.anatomy.device)
    return {"input_ids": input_ids, "attention_mask": mask}


@contextmanager
def _fresh_rotary_state(batch: Batch) -> Iterator[None]:
    """Reset dynamic rotary scaling before and after a pass, because it remembers the longest sequence so far."""
    anatomy = batch.anatomy
    dynamic_modules = []
    if anatomy.batch_safe_length is not None:
        for module in anatomy.model.modules():
            if "dynamic" in str(getattr(module, "rope_type", "")):
                dynamic_modules.append(module)
    _reset_rotary(dynamic_modules, anatomy.device)
    try:
        yield
    finally:
        _reset_rotary(dynamic_modules, anatomy.device)


def _reset_rotary(modules: list[Any], device: torch.device) -> None:
    """Call each module on position 0 alone, which takes it back to its original frequencies."""
    for module in modules:
        zero = torch.zeros(1, 1, device=device)
        if isinstance(module.rope_type, dict):
            for layer_type in module.rope_type:
                module.forward(zero, zero.long(), layer_type)
        else:
            module.forward(zero, zero.long())
