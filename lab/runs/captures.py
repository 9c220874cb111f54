"""The `result.json` of stored activations or gradients."""

from pydantic import BaseModel


class CaptureIndex(BaseModel):
    """Says what was captured, and how many prompts each shard holds."""

    layers: list[int | str]
    at: str
    site: str
    n_layers: int
    d_model: int
    shard_rows: list[int]


class GradientIndex(BaseModel):
    """Says how wide a stored gradient is, and how many chats each shard holds."""

    dims: int
    shard_rows: list[int]
