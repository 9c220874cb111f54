"""Stored runs rely on these values, so a failure here is a change of format."""

import numpy as np
import pytest

from lab.seeds import derive_seed, seeded_rng


# From hashlib alone: the first 8 bytes of SHA-256 over the labels joined by 0x1f, little-endian, divided by 2048.
@pytest.mark.parametrize(
    ("labels", "seed"),
    [
        ((), 707671343257750),
        ((0,), 1985688470609277),
        (("lora", 0, "model.layers.0.mlp.up_proj"), 3412363980969884),
        ((7, "clean-0.12"), 8083872253205044),
        ((np.int64(7), "clean-0.12"), 8083872253205044),
        ((-1, 0.5, "é"), 2734723873659824),
    ],
)
def test_seeds_are_pinned(labels, seed):
    assert derive_seed(*labels) == seed


def test_a_stream_is_a_fresh_pcg64_on_that_seed():
    expected = np.random.Generator(np.random.PCG64(8083872253205044)).random(4).tolist()
    assert [seeded_rng(7, "clean-0.12").random(4).tolist() for _ in range(2)] == [expected, expected]
