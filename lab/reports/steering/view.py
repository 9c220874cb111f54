"""The report of a view: a direction's logit lens, and chats with each token shaded by its projection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.reports.model import Note, Report, Section, ShadedText, ShadedToken
from lab.reports.steering.lens import LENS_CAPTION, lens_table
from lab.runs.folder import RunFolder
from lab.steering.lens_results import Token
from lab.steering.views.results import ViewResult

_ORANGE_RGB = "234, 88, 12"
_BLUE_RGB = "37, 99, 235"
# The text would be hard to read on a stronger background.
_MAX_OPACITY = 0.6
# The most extreme 5% of tokens all get the full colour, so that they do not wash out the others.
_FULL_COLOUR_QUANTILE = 0.95


class _ColourScale(NamedTuple):
    centre: float
    full_colour_distance: float

    def shade(self, token: Token) -> ShadedToken:
        position = (token.value - self.centre) / self.full_colour_distance
        rgb = _ORANGE_RGB if position > 0 else _BLUE_RGB
        opacity = _MAX_OPACITY * min(abs(position), 1)
        return ShadedToken(token.text, f"rgba({rgb}, {opacity:.2f})", tooltip=f"{token.value:.4g}")


def view_report(result: ViewResult, folder: RunFolder) -> Report:
    """Report the tokens that a direction promotes, and where in some chats it is active."""
    sections = []
    if result.chats:
        sections.append(_shaded_chats_section(result))
    if len(result.lens) > 1:
        sections.append(Section("Logit lens, by layer", [lens_table(result.lens)]))
    return Report(
        result.finding,
        table=lens_table([lens for lens in result.lens if lens.layer == result.layer], LENS_CAPTION),
        sections=sections,
        limits=[
            "The lens shows a vector's direct effect on the output. In early layers that is often noise, and later "
            "layers may use the vector in other ways.",
            "A token's activation reflects all the text before it, and a chat's first token is extreme along most "
            "directions.",
        ],
    )


def _shaded_chats_section(result: ViewResult) -> Section:
    scale = _fit_colour_scale(result.chats)
    legend = Note(
        f"Each token is shaded by its projection on the direction. Orange is above the median of {scale.centre:.3g} "
        f"and blue is below, with full colour at {scale.full_colour_distance:.3g} from the median. Point at a token "
        "to see its value."
    )
    chats = [ShadedText([scale.shade(token) for token in chat]) for chat in result.chats]
    return Section(f"Tokens along the direction, at layer {result.layer}", [legend, *chats])


def _fit_colour_scale(chats: Sequence[Sequence[Token]]) -> _ColourScale:
    values = []
    for chat in chats:
        # A chat's first token can have a hundred times the norm of the others, so it counts only if it stands alone.
        counted = chat[1:] if len(chat) > 1 else chat
        values += [token.value for token in counted]
    centre = float(np.median(values))
    distances = abs(np.array(values) - centre)
    return _ColourScale(centre, float(np.quantile(distances, _FULL_COLOUR_QUANTILE)) or 1.0)
