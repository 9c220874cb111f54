"""Builds the works. A work is a list of rows that every contender is given."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

import lab
from experiments.benchmark.machine import Survey
from experiments.benchmark.setups import Setup

TEMPLATE_TOKENS = 24  # All prompts share this many first tokens, as they do under a chat template.
SYSTEM_TOKENS = 64  # The chats that are captured share a system prompt, which is longer.
SHORT_TOKENS = 8  # With prompts this short, nearly all the time goes into decoding.
SIGMA_MAX = 0.01  # This is the strongest weight noise of a sweep.
_FIRST_ID = 32  # Above the padding and special tokens.


class Row(NamedTuple):
    ids: list[int]
    edit: lab.ActivationNoise | lab.Steer | lab.WeightNoise | None = None
    cell: int = 0
    """Rows with the same number have the same setting of the sweep."""


@dataclass(frozen=True)
class Work:
    rows: list[Row]
    new_tokens: int
    """Greedy tokens for each row. With none, the work is to capture every layer's mean over the prompt."""

    def without_edits(self) -> "Work":
        return Work([Row(row.ids) for row in self.rows], self.new_tokens)


def prompts(count: int, survey: Survey, longest: int, seed: int, shared: int = TEMPLATE_TOKENS) -> list[list[int]]:
    """Draw random ids with log-normal lengths. `seed` changes the ids and leaves the lengths."""
    lengths = np.random.default_rng(0).lognormal(np.log(40), 1.1, count).clip(4, longest).astype(int)
    draws = np.random.default_rng([1, seed])
    prefix = draws.integers(_FIRST_ID, survey.vocabulary, shared).tolist()
    return [prefix + draws.integers(_FIRST_ID, survey.vocabulary, length).tolist() for length in lengths]


def activation(setup: Setup, survey: Survey, seed: int) -> Work:
    """Sweep activation noise over layers and strengths. Each row has a random vector of its own."""
    batch = prompts(setup.sweep_prompts, survey, setup.longest, seed)
    # The middles of equal slices of the depth, so that as much can be reused as in a sweep of every layer.
    layers = [int((n + 0.5) * survey.depth / setup.sweep_layers) for n in range(setup.sweep_layers)]
    cells = product(layers, _steps(1.0, setup.strengths))
    rows = [
        Row(ids, lab.ActivationNoise(layer, alpha, seed + cell * len(batch) + n, norm=survey.norms[layer]), cell)
        for cell, (layer, alpha) in enumerate(cells)
        for n, ids in enumerate(batch)
    ]
    return Work(rows, setup.sweep_tokens)


def weight(setup: Setup, survey: Survey, seed: int) -> Work:
    """Sweep weight noise over strengths and seeds. All prompts of a cell have the same noise."""
    batch = prompts(setup.weight_prompts, survey, setup.longest, seed)
    sigmas = [sigma for sigma in _steps(SIGMA_MAX, setup.sigmas) for _ in range(setup.seeds)]
    rows = [Row(ids, lab.WeightNoise(sigma, seed + cell), cell) for cell, sigma in enumerate(sigmas) for ids in batch]
    return Work(rows, setup.sweep_tokens)


def thompson(setup: Setup, survey: Survey, seed: int) -> Work:
    """Build one round of a Thompson search, in which each row has weight noise of its own."""
    batch = prompts(setup.thompson_rows, survey, setup.longest, seed)
    sigmas = _steps(SIGMA_MAX, len(batch))
    rows = [Row(ids, lab.WeightNoise(sigmas[n], seed + n), n) for n, ids in enumerate(batch)]
    return Work(rows, setup.thompson_tokens)


def decode(setup: Setup, survey: Survey, seed: int) -> Work:
    """Generate long replies, with a steering vector and a layer for each row."""
    # No shared prefix: only the unsteered run could reuse it, and this work is about the rate of decoding.
    batch = prompts(setup.decode_rows, survey, SHORT_TOKENS, seed, shared=0)
    vectors = np.random.default_rng([2, seed]).standard_normal((len(batch), survey.width), dtype=np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    layers = [n % survey.depth for n in range(len(batch))]
    edits = [lab.Steer(vector, layer, survey.norms[layer] / 2) for vector, layer in zip(vectors, layers, strict=True)]
    return Work(list(map(Row, batch, edits)), setup.decode_tokens)


def capture(setup: Setup, survey: Survey, seed: int) -> Work:
    """Read every layer of many chats that have one system prompt."""
    return Work([Row(ids) for ids in prompts(setup.chats, survey, setup.longest, seed, SYSTEM_TOKENS)], 0)


WORKS: dict[str, Callable[[Setup, Survey, int], Work]] = {
    build.__name__: build for build in (activation, weight, thompson, decode, capture)
}
HYBRID = "hybrid"
"""The activation sweep on a model of its own, which has layers of linear attention."""


def build_work(name: str, setup: Setup, survey: Survey) -> tuple[Work, Work]:
    """Build a work and a short warm-up for it. The warm-up has other ids and noise, so it leaves nothing to reuse."""
    build = activation if name == HYBRID else WORKS[name]
    other = build(setup, survey, 10**6)
    warm_up = Work(other.rows[:2] + other.rows[-2:], min(other.new_tokens, 3))
    return build(setup, survey, 0), warm_up


def _steps(top: float, count: int) -> list[float]:
    return [top * (n + 1) / count for n in range(count)]
