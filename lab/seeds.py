"""Random generators that are named by what they are for, so that no draw depends on the draws before it."""

import hashlib

import numpy as np


def derive_seed(*labels: object) -> int:
    """Hash the labels to a seed below 2**53, which every JSON reader keeps exact. Stored runs rely on this mapping."""
    digest = hashlib.sha256("\x1f".join(map(str, labels)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 11


def seeded_rng(*labels: object) -> np.random.Generator:
    """Make a generator whose draws depend on these labels alone."""
    return np.random.Generator(np.random.PCG64(derive_seed(*labels)))
