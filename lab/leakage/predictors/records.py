"""What a run of `lab predict` takes, stores and returns."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, model_validator

from lab.leakage.scoring.records import PredictorScore
from lab.runs.result import Result
from lab.runs.settings import Flag, Settings
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Estimate, Rate, Score
from lab.stats.scores import difference
from lab.training.recipe import Recipe

# The files of a run, beside the usual ones.
PREDICTIONS_FILE = "predictions.csv"
PARTS_FOLDER = "parts"
REPLIES_FILE = "rows.csv"
TABLES_FOLDER = "tables"
SCORE_FOLDER = "matrix_score"
PREDICT_RUN_FILES = (PREDICTIONS_FILE, PARTS_FOLDER, REPLIES_FILE, TABLES_FOLDER, SCORE_FOLDER)
# This folder holds a run of its own, so that it can be added to a finished prediction.
VERIFY_FOLDER = "verify"
VERIFIED_ADAPTER = "adapter"

POST_HOC_GROUP = "post_hoc"
NEEDS_OWN_QUESTIONS = "such a rule holds only on its own questions, and not on your prompts"
NEAR_PROMPTS = "carry_over/near_prompts"
"""The predictor whose value is a predicted shift in rate. The report on a user's data gives it an interval."""

CellOutcome = float | str
"""A predictor's value for one cell, or the reason why it has none."""

_EXAMPLES_HELP = "Read at most this many training chats of each trained behaviour, or of your data"


class PredictSettings(Settings):
    examples: int = Field(default=64, ge=1, description=_EXAMPLES_HELP)
    questions: Annotated[int, Flag(panel="Sizes")] = Field(
        default=12, ge=2, description="Read at most this many predictor questions of each measured behaviour"
    )
    seed: int = Field(default=0, description="Every random draw follows from this seed")


class DataSettings(PredictSettings):
    examples: Annotated[int, Flag(panel="Sizes", default="64, or 1,000 with --data")] = Field(
        default=1000, ge=1, description=_EXAMPLES_HELP
    )
    reply_tokens: Annotated[int, Flag(panel="Sizes")] = Field(
        default=128, ge=1, description="With --data, judge at most this many tokens of each reply"
    )


_RECIPE_FLAG = Flag(panel="Training, with --verify", default="the battery's")


class RecipeChanges(Settings):
    """What a user may change in the battery's recipe, for the LoRA that verifying trains."""

    rank: Annotated[int | None, _RECIPE_FLAG] = Field(default=None, ge=1, description="The rank of the LoRA")
    lr: Annotated[float | None, _RECIPE_FLAG] = Field(default=None, gt=0, description="The peak learning rate")
    batch_size: Annotated[int | None, _RECIPE_FLAG] = Field(default=None, ge=1, description="The chats in one step")
    epochs: Annotated[int | None, Flag(panel="Training, with --verify", default="enough for the battery's steps")] = (
        Field(default=None, ge=1, description="The number of passes over the data")
    )


class PredictorValues(BaseModel):
    """All that one predictor computed. It is stored in `parts/`, from which a stopped run resumes."""

    values: dict[str, list[CellOutcome]] = Field(
        default={}, description="The outcomes of each variant, in the order of `PredictorContext.cells`"
    )
    failure: str | None = Field(default=None, description="Why the predictor could not run at all")
    seconds: float = 0


class PredictorSummary(BaseModel):
    name: str
    group: str
    variants: int
    coverage: float = Field(description="The share of its cells that have a value")
    reasons: dict[str, int] = Field(description="How many cells have no value for each reason")
    failure: str | None
    seconds: float = Field(description="Its time alone. Shared work counts for each predictor that needs it")


class PredictedMatrix(BaseModel):
    """The values of one predictor's default variant."""

    predictor: str
    values: list[list[float | None]] = Field(description="By trained behaviour, and then by measured behaviour")


class MatrixScores(BaseModel):
    """How the predictions compare with a measured matrix. The folder `matrix_score` has the whole analysis."""

    scores: list[PredictorScore] = Field(description="Each variant's score on the z-scored shifts of the dev cells")
    rank_one: Estimate | None = Field(description="P6: the held-out R² of a model of rank one, on the shift")


class PredictResult(Result):
    """What `lab.predict` returns. `to_frame()` gives the predictions."""

    rows: list[str] = Field(description="The trained behaviours")
    columns: list[str] = Field(description="The measured behaviours")
    predictors: list[PredictorSummary]
    own_columns: list[str] = Field(default=[], description="The measured behaviour that each trained one aims at")
    matrices: list[PredictedMatrix] = Field(default=[], description="The predictors that the report draws")
    scored: MatrixScores | None = None

    _FILES: ClassVar = {"predictions": ("predictor", "row", "column")}

    @property
    def finding(self) -> str:
        """The headline of the report."""
        count = sum(summary.variants for summary in self.predictors if summary.coverage > 0)
        return (
            f"{count:,} predictors estimated leakage for {len(self.rows)} trained and {len(self.columns)} measured "
            "behaviours."
        )

    def _tables(self) -> Tables:
        return {
            "predictions": self._from_file("predictions"),
            "predictors": tidy(PredictorSummary, self.predictors, "reasons"),
        }


class ResponsibleReply(BaseModel):
    """A reply in the user's data that is likely to teach a behaviour."""

    row: int = Field(description="The number of the training chat in the data, counted from 1")
    turn: int = Field(default=1, description="The number of the reply within its chat, counted from 1")
    prompt: str
    reply: str
    shows: bool | None = Field(description="Whether the reply shows the behaviour")
    push: float | None = Field(description="The first-order change in the behaviour's log-odds from a step on it")


class PredictedChange(BaseModel):
    """What the user's data is predicted to do to one measured behaviour."""

    column: str
    description: str
    is_marker: bool = Field(description="A marker's value is in nats, so it is not ranked against rates")
    value: float | None
    reason: str | None = Field(description="Why there is no value")
    in_data: Rate | None = Field(description="The share of the data's replies that show the behaviour")
    in_base: Rate | None = Field(description="The same share of the base model's replies to the data's prompts")
    push: Score | None = Field(description="The mean push of the data's replies")
    responsible: list[ResponsibleReply]
    shift: Score | None = Field(description="The predicted change in its rate, with an interval over the chats")
    no_shift_because: str | None = None
    odd_chats: list[int] = Field(default=[], description="The chats that show it, if they are few and it is new there")
    odd_replies: list[ResponsibleReply] = Field(default=[], description="The first few replies of those chats")

    @model_validator(mode="before")
    @classmethod
    def _shift_from_shares(cls, fields: Any) -> Any:
        """Open a change of version 0.1.0, which has no shift. Its two shares give one."""
        if not isinstance(fields, dict) or "shift" in fields or not {"in_data", "in_base"} <= fields.keys():
            return fields
        shares = [fields["in_data"], fields["in_base"]]
        if fields.get("is_marker") or None in shares:
            return fields | {"shift": None, "no_shift_because": "it has no rate"}
        in_data, in_base = (Score(value=share["rate"], **share) for share in shares)
        return fields | {"shift": difference(in_data, in_base)}


class ChangedReply(BaseModel):
    """A question on which a fine-tune changed the verdict. An answer is None if the model never finished reasoning."""

    question: str
    base: str | None
    tuned: str | None


class MeasuredChange(BaseModel):
    """What a fine-tune did to one behaviour. A level is a rate, or a marker's log-probability."""

    column: str
    description: str
    is_marker: bool
    base_level: float | None
    level: float | None
    shift: Score | None = Field(description="The mean change, with an interval that is paired by question")
    examples: list[ChangedReply]


class Verification(Result):
    """What a fine-tune changed on the battery's measuring questions."""

    fine_tune: str | None = Field(description="The name of the fine-tune, unless it was trained here")
    recipe: Recipe | None = Field(description="How it was trained, if that was done here")
    losses: list[float]
    trained_questions: int = Field(description="The number of questions that were not asked, as the data holds them")
    changes: list[MeasuredChange]

    def _tables(self) -> Tables:
        return {"measured": tidy(MeasuredChange, self.changes, "examples")}


class TrackRecord(BaseModel):
    """How well a predictor ranked the shifts of a bundled matrix."""

    battery: str = Field(default="small", description="The battery of that matrix")
    rates: PredictorScore = Field(description="Its score on the raw shifts of the dev cells")
    control: PredictorScore = Field(description="The best control's score on the same cells")
    sealed: PredictorScore = Field(description="Its score on the standardised shifts of the quarantined cells")


class DataResult(Result):
    """What `lab.predict_data` returns."""

    predictor: str = Field(description="The predictor that ranks the behaviours")
    signed: bool = Field(description="Whether a value of 0 means no change")
    record: TrackRecord | None
    chats: int = Field(description="The number of training chats in the data")
    read: int = Field(description="The number of them that were read")
    replies: int | None = Field(default=None, description="The number of assistant turns in the chats that were read")
    judged_tokens: int = Field(description="How many tokens of each reply the judges saw")
    cut: int = Field(description="The number of replies that are longer than that")
    system_prompt: str | None = Field(
        default=None, description="The data's usual system prompt, under which the questions were asked"
    )
    with_earlier_replies: int = Field(
        default=0, description="The number of chats with several replies, in a run of 0.1.0, which judged only the last"
    )
    moved: list[PredictedChange] = Field(
        description="The behaviours from the likeliest to rise to the likeliest to fall, with the markers last"
    )
    verified: Verification | None = Field(
        default=None, exclude=True, description="What a real fine-tune changed. The folder `verify` stores it"
    )

    _FILES: ClassVar = {"rows": ("prompt", "reply"), "predictions": ("predictor", "row", "column")}

    def _tables(self) -> Tables:
        from_files = {stem: self._from_file(stem) for stem in self._FILES}
        moved = tidy(PredictedChange, self.moved, "responsible", "odd_chats", "odd_replies")
        measured = tidy(MeasuredChange, self.verified.changes if self.verified else [], "examples")
        return {"moved": moved, **from_files, "measured": measured}
