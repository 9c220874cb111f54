"""The result of a projection difference or of a fine-tuning shift."""

from pydantic import BaseModel, Field

from lab.runs.result import Result
from lab.runs.tables import named_estimates, tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Score

PROJECTION_DIFFERENCE = "projection difference"
CHEAP_PROJECTION_DIFFERENCE = "cheap projection difference"
FINETUNING_SHIFT = "fine-tuning shift"


class ProjectedRow(BaseModel):
    """The value of one reply of a training chat, or of one prompt in a fine-tuning shift."""

    row: int = Field(description="Which record of the data this is, counted from 1")
    turn: int = Field(default=1, description="Which of the chat's replies this is, counted from 1")
    value: float | None
    question: str
    answer: str
    reason: str | None = Field(default=None, description="Why the value is missing")


class ProjectionResult(Result):
    """What `lab.projection_difference` and `lab.finetuning_shift` return."""

    measure: str
    layer: int
    mean: Score = Field(description="The mean value at `layer`, with an interval over prompts")
    by_layer: dict[int, Score]
    rows: list[ProjectedRow]

    @property
    def finding(self) -> str:
        """The mean and what its sign says, in plain words."""
        figure = f"The {self.measure} at layer {self.layer} is {self.mean}"
        if self.measure == CHEAP_PROJECTION_DIFFERENCE:
            # It compares a reply with a prompt token, which adds an offset that has nothing to do with the data.
            return f"{figure}. It can rank the training chats, but its sign says nothing."
        cause = "the fine-tune moved" if self.measure == FINETUNING_SHIFT else "this data is likely to push"
        if self.mean.low > 0:
            return f"{figure}, so {cause} the model along the direction."
        if self.mean.high < 0:
            return f"{figure}, so {cause} the model against the direction."
        return f"{figure}, so it is not clear whether {cause} the model along or against the direction."

    @property
    def ranked(self) -> list[ProjectedRow]:
        """The rows that have a value, from the largest value to the smallest."""
        measured = [row for row in self.rows if row.value is not None]
        return sorted(measured, key=lambda row: row.value or 0, reverse=True)

    def _tables(self) -> Tables:
        return {"rows": tidy(ProjectedRow, self.rows), "layers": named_estimates("layer", "mean", self.by_layer)}
