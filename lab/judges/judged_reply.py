"""A judged reply, as results, tables and reports show it."""

from pydantic import BaseModel

REPLIES = "replies.csv"


class JudgedReply(BaseModel):
    id: str
    condition: str
    question: str
    text: str
    score: float | None
    unjudged: str | None
    """Why there is no score."""
    coherent: bool | None
    """None if a judge of coherence gave no verdict."""
