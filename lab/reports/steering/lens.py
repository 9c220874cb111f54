"""A logit lens as a table."""

from collections.abc import Sequence

from lab.reports.model import Table
from lab.steering.lens_results import Lens, Token

# More tokens than this would not fit a line of the terminal.
_MAX_TOKENS = 8
LENS_CAPTION = (
    "The logit lens puts the direction through the model's final norm and output head. The table lists the tokens "
    "whose logits it raises most, and those whose logits it lowers most."
)


def lens_table(lenses: Sequence[Lens], caption: str = "") -> Table:
    """List the tokens whose logits each layer's vector raises most, and those that it lowers most."""
    rows = [(str(lens.layer), _quoted(lens.top), _quoted(lens.bottom)) for lens in lenses]
    return Table(("Layer", "Promotes", "Suppresses"), rows, caption)


def _quoted(tokens: Sequence[Token]) -> str:
    return "  ".join(repr(token.text) for token in tokens[:_MAX_TOKENS])
