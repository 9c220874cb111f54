"""What the logit lens returns. These classes need no torch, so that a report can read them."""

from pydantic import BaseModel


class Token(BaseModel):
    """A token with a number attached: a probability, a logit or a projection."""

    text: str
    id: int
    value: float


class Lens(BaseModel):
    """The tokens that one vector stands for.

    For an activation, `top` holds the likeliest tokens with their probabilities. For a direction, `top` holds the
    tokens whose logits it raises most, and `bottom` holds those whose logits it lowers most.
    """

    layer: int | None
    top: list[Token]
    bottom: list[Token] = []
