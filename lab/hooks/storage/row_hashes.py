"""Hashes of a call's prompts and edits, by which a run folder tells whether its stored work is for the same call."""

import hashlib
from collections.abc import Sequence
from functools import cache

from lab.hooks.edits import WeightNoise
from lab.hooks.engine.rows import Row, WeightChange
from lab.hooks.introspection.checksum import HASH_DIGITS


def hash_prompts(rows: Sequence[Row]) -> str:
    """Hash the rows' tokens, and the positions at which they are read."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(repr(row.tokens).encode())
        if row.read_position is not None:
            digest.update(str(row.read_position).encode())
    return digest.hexdigest()[:HASH_DIGITS]


def hash_edits(rows: Sequence[Row]) -> str | None:
    """Hash what the rows' edits of activations and weights do. An `Apply` cannot be hashed, and gives None."""
    digest = hashlib.sha256()
    hash_weights_once = cache(_hash_weights)
    for row in rows:
        # The key of an `Apply` is a bare object, and all other keys are tuples.
        if any(not isinstance(change.key, tuple) for change in row.stream):
            return None
        stream_changes = [(change.key, change.point, change.where) for change in row.stream]
        weight_changes = [hash_weights_once(change) for change in row.weights]
        digest.update(repr((stream_changes, weight_changes)).encode())
    return digest.hexdigest()[:HASH_DIGITS]


def _hash_weights(change: WeightChange) -> str:
    if isinstance(change.key, WeightNoise):
        return repr(change.key)
    # An adapter's name would not do, because it may have been trained again in the same folder.
    digest = hashlib.sha256()
    for name, factors in change.factors().items():
        digest.update(name.encode())
        for matrix in factors:
            if matrix is not None:
                digest.update(matrix.numpy().tobytes())
    return digest.hexdigest()
