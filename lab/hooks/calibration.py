"""Measures a model's usual activations, by which noise is scaled and to which `Ablate(to="mean")` sets units.

A prompt's first token is unlike the rest: its norm can be a hundred times theirs.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lab.hooks.binding.read_plans import read_all_tokens
from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Point, Row


def usual_norms(engine: Engine, prompts: Sequence[Tokens], statistic: Literal["median", "mean"]) -> list[float]:
    """Return the median or mean norm of each layer's residual stream. The median leaves out the first tokens."""
    read = Read(tuple(range(engine.local.anatomy.n_layers)), "all", norms=True)
    norms_by_row = engine.capture([Row(tokens) for tokens in prompts], read)
    has_later_tokens = any(len(tokens.ids) > 1 for tokens in prompts)
    first_position = 1 if statistic == "median" and has_later_tokens else 0
    summarise = np.median if statistic == "median" else np.mean
    usual = []
    for layer in read.layers:
        norms = torch.cat([row_norms[layer][first_position:] for row_norms in norms_by_row])
        usual.append(float(summarise(norms.numpy())))
    return usual


def usual_mean(engine: Engine, prompts: Sequence[Tokens], point: Point) -> Tensor:
    """Average the activations at one site and layer over the prompts' tokens, without the first tokens."""
    site, layer = point
    read = read_all_tokens(engine.local.anatomy, [layer], site)
    values_by_row = engine.capture([Row(tokens) for tokens in prompts], read)
    return torch.cat([values[layer][1:] for values in values_by_row]).mean(dim=0)
