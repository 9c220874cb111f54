"""Colours for tokens, by their projection on a direction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.steering.results import Token


class Shaded(NamedTuple):
    centre: float
    reach: float
    chats: list[list[tuple[Token, str]]]


def shaded(chats: Sequence[Sequence[Token]]) -> Shaded:
    """The scale leaves out each chat's first token, whose norm can be a hundred times that of the rest."""
    values = np.array([token.value for chat in chats for token in chat[1:] or chat])
    centre = float(np.median(values))
    reach = float(np.quantile(abs(values - centre), 0.95)) or 1.0
    return Shaded(
        centre, reach, [[(token, _colour((token.value - centre) / reach)) for token in chat] for chat in chats]
    )


def _colour(share: float) -> str:
    return f"rgba({'234, 88, 12' if share > 0 else '37, 99, 235'}, {0.6 * min(abs(share), 1):.2f})"
