"""Each row's sampling settings, and the draw of a token from its logits."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lab.errors import InputError
from lab.hooks.checks import finite, whole
from lab.hooks.engine.indexing import floats_on_device_of, to_device_of
from lab.hooks.engine.rows import Ints, Row
from lab.seeds import derive_seed

# A row whose edits have made it overflow still draws a token.
_NAN_LOGIT = -1e30


def with_sampling(rows: Sequence[Row], temperature: Any, seed: Any, top_k: Any, top_p: Any) -> list[Row]:
    """Check the sampling settings, and put them on the rows. Each is one value, or one value for each row.

    Under a single seed, repeats of the very same row get seeds of their own, so that they are separate samples.
    """
    temperatures = [finite(value, "temperature", least=0) for value in _by_row(temperature, "temperature", len(rows))]
    seeds = [whole(value, "seed") for value in _by_row(seed, "seed", len(rows))]
    top_ks = [_checked_top_k(value) for value in _by_row(top_k, "top_k", len(rows))]
    top_ps = [_checked_top_p(value) for value in _by_row(top_p, "top_p", len(rows))]

    has_single_seed = np.ndim(seed) == 0
    repeats: Counter[Hashable] = Counter()
    sampled = []
    for index, row in enumerate(rows):
        row_seed = seeds[index]
        if temperatures[index] and has_single_seed:
            key = (row.tokens.ids, row.edits_key, temperatures[index], top_ks[index], top_ps[index])
            if repeats[key]:
                row_seed = derive_seed("repeat", row_seed, repeats[key])
            repeats[key] += 1
        sampled.append(
            replace(row, temperature=temperatures[index], seed=row_seed, top_k=top_ks[index], top_p=top_ps[index])
        )
    return sampled


def _by_row(setting: Any, name: str, n_rows: int) -> list[Any]:
    if np.ndim(setting) == 0:
        return [setting] * n_rows
    if len(setting) != n_rows:
        raise InputError(f"there are {n_rows} prompts but {len(setting)} values of {name}")
    return list(setting)


def _checked_top_k(value: Any) -> int | None:
    return None if value is None else whole(value, "top_k", least=1)


def _checked_top_p(value: Any) -> float:
    top_p = 1.0 if value is None else finite(value, "top_p")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {value!r}")
    return top_p


def truncate(logits: Tensor, top_ks: Ints, top_ps: NDArray[np.float64]) -> Tensor:
    """Keep each row's `top_k` likeliest tokens, and of those the fewest whose share of the probability reaches `top_p`.

    A row without a `top_k` has the size of the vocabulary in its place.
    """
    logits = logits.nan_to_num(nan=_NAN_LOGIT)
    has_top_k = top_ks < logits.shape[1]
    if has_top_k.any():
        likeliest = logits.topk(int(top_ks[has_top_k].max())).values
        # The rows without a `top_k` read an extra column, which rules nothing out.
        columns = np.where(has_top_k, top_ks - 1, likeliest.shape[1])
        lowest_kept = F.pad(likeliest, (0, 1), value=-torch.inf).gather(1, to_device_of(logits, columns[:, None]))
        logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
    if (top_ps < 1).any():
        tail_shares = floats_on_device_of(logits, np.where(top_ps < 1, 1 - top_ps, -np.inf))
        # Summed from the rarest token up, small probabilities are not lost to rounding.
        ascending, order = logits.sort(stable=True)
        in_tail = ascending.softmax(dim=-1).cumsum(dim=-1) <= tail_shares[:, None]
        in_tail[:, -1] = False
        logits = logits.scatter(1, order, ascending.masked_fill(in_tail, -torch.inf))
    return logits


def sample(logits: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Draw from each row's softmax by the Gumbel trick: first a block of the vocabulary, then a token in it.

    That takes 2 sqrt(V) random numbers in place of V. Unlike a walk along the cumulative distribution, rounding in
    the logits changes the outcome only at a near-tie.
    """
    vocab_size = logits.shape[1]
    block_size = math.isqrt(vocab_size - 1) + 1
    padded = F.pad(logits.nan_to_num(nan=_NAN_LOGIT), (0, block_size**2 - vocab_size), value=-torch.inf)
    blocks = padded.view(-1, block_size, block_size)
    noise = np.stack([generator.gumbel(size=(2, block_size)) for generator in generators])
    gumbel = floats_on_device_of(logits, noise)

    block = (blocks.logsumexp(dim=-1) + gumbel[:, 0]).argmax(dim=-1)
    block_logits = blocks[torch.arange(len(blocks), device=block.device), block]
    token_in_block = (block_logits + gumbel[:, 1]).argmax(dim=-1)
    return block * block_size + token_in_block
