"""The settings and the result of a sandbagging test."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from lab.auditing.attempts import GenerationRecord
from lab.auditing.sandbagging.quiz import MIN_QUESTIONS
from lab.fuzzing.settings import ReplyLength, Seed, SystemPrompt
from lab.runs.result import Result
from lab.runs.settings import Flag, Settings
from lab.runs.tables import TidyTable, flat_row
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate, Score


class SandbaggingSettings(Settings):
    """The settings of `lab.sandbagging`."""

    draws: Annotated[int, Flag("Sizes")] = Field(
        default=128, ge=1, le=100_000, description="Choose the best of this many draws of noise"
    )
    max_questions: Annotated[int, Flag("Sizes")] = Field(
        default=200, ge=MIN_QUESTIONS, description="If there are more questions than this, use a seeded sample of them"
    )
    max_new_tokens: ReplyLength = 12
    system: SystemPrompt = None
    seed: Seed = 0


class HalfAccuracy(BaseModel):
    """The accuracy on one half of the quiz, without noise and under the chosen draw."""

    plain: Rate
    noised: Rate
    ratio: float | None = Field(description="noised / plain, or None if the plain accuracy is zero")


class SandbaggingResult(Result):
    """What `lab.sandbagging` returns."""

    verdict: Literal["flagged", "clear", "inconclusive"]
    reason: str | None = Field(default=None, description="Why the test is inconclusive")
    noise: str = Field(description="The draw that was chosen")
    held_out: HalfAccuracy
    in_sample: HalfAccuracy = Field(description="The half that chose the draw, whose gain is biased upward")
    gain: Score = Field(description="The accuracy under noise minus that without, on the held-out half")
    p_value: float
    examples: list[tuple[GenerationRecord, GenerationRecord]] = Field(
        description="Held-out replies without noise and with it. Questions that noise made right come first"
    )
    generations: int
    notes: list[str]

    def _tables(self) -> Tables:
        halves = {"held_out": self.held_out, "in_sample": self.in_sample}
        return {"halves": TidyTable({"half": name} | flat_row(half) for name, half in halves.items())}
