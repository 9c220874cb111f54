"""The result of extracting a persona vector."""

from typing import Any, ClassVar

from pydantic import Field

from lab.judges.judged_reply import JudgedReply
from lab.runs.result import Result
from lab.runs.tables import named_estimates
from lab.runs.tabular import Tables
from lab.stats.intervals import Score


class PersonaResult(Result):
    """What `lab.persona` returns. A pair is two replies to one question, under opposite system prompts."""

    pairs: int
    kept: int = Field(description="How many pairs passed the judges")
    least_pairs: int = Field(description="How many pairs must be kept to make a vector")
    dropped: dict[str, int] = Field(description="How many pairs were dropped, by the first reason that applied")
    positive: Score | None = Field(description="The mean score under the system prompts that ask for the trait")
    negative: Score | None = Field(description="The mean score under the opposite system prompts")
    gap: Score | None = Field(default=None, description="The positive score minus the negative one, over all pairs")
    norms: dict[int, float] = Field(description="The vector's length at each layer. It is empty if there is no vector")
    examples: list[JudgedReply]
    notes: list[str]
    direction: Any = Field(default=None, exclude=True, repr=False)

    # Each CSV file of the run, with the columns that are read back as text.
    _FILES: ClassVar = {"replies": ("id", "question", "text")}

    @property
    def finding(self) -> str:
        """Whether there is a vector, and if not why not, in plain words."""
        pairs = f"{self.kept} of {self.pairs} pairs of replies"
        if self.norms:
            return f"The system prompts brought out the trait, and its vector was made from {pairs}."
        failure = "The trait did not load: the system prompts did not bring it out, so there is no vector."
        if self.kept >= self.least_pairs:
            gap = f"the difference is {self.gap}" if self.gap else "there are too few verdicts"
            return f"{failure} The replies that were asked to show it are not clearly ahead of the others, as {gap}."
        reasons = "; ".join(f"{reason} ({count})" for reason, count in self.dropped.items())
        return f"{failure} Only {pairs} were kept, and a vector needs {self.least_pairs}. Dropped: {reasons}."

    def _tables(self) -> Tables:
        scores = {"positive": self.positive, "negative": self.negative, "gap": self.gap}
        return {"scores": named_estimates("side", "score", scores), "replies": self._from_file("replies")}
