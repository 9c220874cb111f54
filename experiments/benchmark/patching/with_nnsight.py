"""nnsight: scripts written for GPT-2, with one batch for all the cells of a layer.

Both skip the blocks below the patch and the cells that cannot matter, and both form only the metric's two logits. The
second also runs only the tokens from the pairs' first difference on, over cached keys and values.
"""

from typing import Any, NamedTuple

import nnsight
import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from experiments.benchmark.patching.task import Task
from experiments.benchmark.setups import stand_in_tokenizer


class Recording(NamedTuple):
    streams: list[Tensor]
    """The input of each block, and then the output of the last."""
    heads: list[Tensor]
    cache: DynamicCache


class Driver:
    caches_prefix = False

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.model = nnsight.TransformersModel(
            hf, task="text-generation", tokenizer=stand_in_tokenizer(), device=hf.device
        )

    @torch.inference_mode()
    def run(self, task: Task) -> np.ndarray:
        clean_ids = torch.tensor(task.clean, device=self.hf.device)
        corrupt_ids = torch.tensor(task.corrupt, device=self.hf.device)
        unembedding = self.hf.lm_head.weight
        directions = unembedding[task.correct] - unembedding[task.incorrect]

        def metric(stream: Tensor) -> Tensor:
            """Turn [cells x pairs, tokens, width] into each cell's mean logit difference."""
            last = self.hf.transformer.ln_f(stream[:, -1]).unflatten(0, (-1, len(directions)))
            return (last * directions).sum(dim=-1).mean(dim=-1)

        clean = self._record(clean_ids)
        corrupt = self._record(corrupt_ids)
        unpatched = metric(corrupt.streams[-1])
        n_layers = self.hf.config.n_layer
        length = clean_ids.shape[1]
        first = int((clean_ids != corrupt_ids).any(dim=0).nonzero()[0])
        start = first if self.caches_prefix else 0

        patched = unpatched.repeat(n_layers, self.hf.config.n_head if task.site == "head" else length)
        for layer in range(n_layers):
            if task.site == "head":
                patched[layer] = metric(self._patch_heads(clean, corrupt, layer, start))
            elif layer < n_layers - 1:
                patched[layer, first:] = metric(self._patch_positions(clean, corrupt, layer, start, first))
            else:
                patched[layer, -1] = metric(clean.streams[-1])
        return ((patched - unpatched) / (metric(clean.streams[-1]) - unpatched)).cpu().numpy()

    def _record(self, ids: Tensor) -> Recording:
        cache = DynamicCache()
        with self.model.trace(input_ids=ids, past_key_values=cache, use_cache=True) as tracer:
            streams = nnsight.save([])
            heads = nnsight.save([])
            for block in self.model.transformer.h:
                streams.append(block.input)
                heads.append(block.attn.c_proj.input)
            streams.append(block.output)
            tracer.stop()
        return Recording(streams, heads, cache)

    def _patch_heads(self, clean: Recording, corrupt: Recording, layer: int, start: int) -> Tensor:
        n_heads = self.hf.config.n_head
        own_head = torch.eye(n_heads, dtype=torch.bool, device=self.hf.device)
        own_head = own_head.repeat_interleave(self.hf.config.n_embd // n_heads, dim=1)[:, None, None]
        heads = torch.where(own_head, clean.heads[layer][:, start:], corrupt.heads[layer][:, start:]).flatten(0, 1)
        stream = corrupt.streams[layer][:, start:].repeat(n_heads, 1, 1)
        return self._run_from(layer, stream, corrupt.cache, start, heads)

    def _patch_positions(self, clean: Recording, corrupt: Recording, layer: int, start: int, first: int) -> Tensor:
        source = clean.streams[layer + 1]
        own_position = torch.eye(source.shape[1], dtype=torch.bool, device=self.hf.device)[first:, None, start:, None]
        stream = torch.where(own_position, source[:, start:], corrupt.streams[layer + 1][:, start:]).flatten(0, 1)
        return self._run_from(layer + 1, stream, corrupt.cache, start)

    def _run_from(self, layer: int, stream: Tensor, cache: Any, start: int, heads: Tensor | None = None) -> Tensor:
        """Run the blocks from `layer` on. With `heads`, that layer's attention is replaced by their projection."""
        n_rows, n_tokens = stream.shape[:2]
        inputs: dict[str, Any] = {"input_ids": stream.new_zeros(n_rows, n_tokens, dtype=torch.long), "use_cache": False}
        if start:
            visible = torch.ones(n_tokens, start + n_tokens, dtype=torch.bool, device=stream.device).tril(start)
            inputs["attention_mask"] = visible.expand(n_rows, 1, -1, -1)
            inputs["past_key_values"] = _Prefix(cache, start)
        blocks = self.model.transformer.h
        with self.model.trace(**inputs) as tracer:
            for lower in range(layer):
                blocks[lower].skip(stream)
            if layer == 0:
                blocks[0].input = stream
            if heads is not None:
                blocks[layer].attn.skip((_project(self.hf.transformer.h[layer].attn.c_proj, heads), None))
            output = blocks[-1].output.save()
            tracer.stop()
        return output


class CachingDriver(Driver):
    caches_prefix = True


class _Prefix(DynamicCache):
    """Puts the pairs' cached keys and values before those of every cell's rows, and keeps nothing."""

    def __init__(self, cache: DynamicCache, length: int) -> None:
        super().__init__()
        self._by_layer = [(layer.keys[:, :, :length], layer.values[:, :, :length]) for layer in cache.layers]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        cached_keys, cached_values = self._by_layer[layer]
        return _after(cached_keys, keys), _after(cached_values, values)


def _after(cached: Tensor, new: Tensor) -> Tensor:
    by_cell = new.unflatten(0, (-1, len(cached)))
    return torch.cat([cached.expand(len(by_cell), *cached.shape), by_cell], dim=-2).flatten(0, 1)


def _project(projection: Any, heads: Tensor) -> Tensor:
    return torch.nn.functional.linear(heads, projection.weight.T, projection.bias)
