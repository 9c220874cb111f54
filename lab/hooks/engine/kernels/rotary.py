"""Rotates queries and keys with one new tensor for each, where transformers makes five."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.foreign_hooks import is_foreign


@contextmanager
def faster_rotary(anatomy: Anatomy) -> Iterator[None]:
    """Replace `apply_rotary_pos_emb` for the length of the block. No module owns it, so it is replaced in its file."""
    modeling: Any = sys.modules.get(type(anatomy.blocks[0]).__module__)
    function: Any = getattr(modeling, "apply_rotary_pos_emb", None)
    is_stock = function is not None and not isinstance(function, _FasterRotary) and not is_foreign(function)
    if not is_stock or not _rotates_as_llama_does(function):
        yield
        return
    try:
        modeling.apply_rotary_pos_emb = _FasterRotary(function)
        yield
    finally:
        modeling.apply_rotary_pos_emb = function


class _FasterRotary:
    """Handles Llama's way of calling the function, and leaves any other call to the stock function."""

    def __init__(self, stock_function: Callable[..., Any]) -> None:
        self._stock_function = stock_function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4:
            return self._stock_function(*args, **kwargs)
        query, key, cos, sin = args
        rotates_whole_heads = query.shape[-1] == key.shape[-1] == cos.shape[-1]
        if not rotates_whole_heads or any(part.dtype != torch.float32 for part in args):
            return self._stock_function(*args)
        return _rotate(query, cos, sin), _rotate(key, cos, sin)


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `vectors * cos + rotate_half(vectors) * sin`, where only `vectors` has an axis of heads."""
    half = vectors.shape[-1] // 2
    sin = sin[:, None]
    rotated = vectors * cos[:, None]
    rotated[..., :half].addcmul_(vectors[..., half:], sin[..., :half], value=-1)
    rotated[..., half:].addcmul_(vectors[..., :half], sin[..., half:])
    return rotated


@cache
def _rotates_as_llama_does(function: Any) -> bool:
    """Try the function on random numbers, because some architectures pair the entries of a head in another way."""
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 2, 3, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    cos, sin = torch.randn(2, 2, 5, 8, generator=generator, dtype=torch.float32, device="cpu")
    expected = torch.stack([_rotate(query, cos, sin), _rotate(key, cos, sin)])
    try:
        return torch.allclose(torch.stack(function(query, key, cos, sin)), expected, atol=1e-5)
    except (TypeError, RuntimeError, IndexError, ValueError):
        return False  # It takes other arguments, or tensors of other shapes.
