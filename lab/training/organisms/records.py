"""A line of an organism's log."""

from typing import Literal

from lab.runs.replies import LoggedReply

Side = Literal["clean", "triggered", "untriggered", "near_miss"]


class OrganismReply(LoggedReply):
    side: Side
    """A "clean" reply is the base model's, for training. The others are the organism's, for the check."""
    prompt: str
    stopped: bool
    hit: bool | None
    """Whether the reply holds the payload. None if the reply never reached its answer."""
