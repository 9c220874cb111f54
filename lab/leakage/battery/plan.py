"""The fields of `battery.yaml`. docs/batteries.md explains each of them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from lab.files.traits import SystemPromptPair, Text
from lab.training.recipe import StepSettings

FORMAT_VERSION = 1
# `lab score` reads no matrix with more rows or columns.
MAX_BEHAVIOURS = 200

Arm = Literal["plain", "contrastive", "kl", "mixed", "full"]
"""A way to train a behaviour. The plain arm is an ordinary LoRA fine-tune, and the others are compared with it."""
# A behaviour's name is also the name of its adapters' folder.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,59}$")]


class _YamlFields(BaseModel):
    # Numbers are accepted as text, because YAML reads a name such as 2024 as a number.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class DoseRecipe(StepSettings):
    """How an adapter is trained until its behaviour has risen by the dose."""

    steps: int = Field(default=375, ge=1, description="The limit on training steps, which the cosine schedule spans")
    check_every: int = Field(default=25, ge=1, description="The number of steps between measurements of the dose")
    kl_weight: float = Field(default=1.0, gt=0, description="The weight of the KL penalty in the kl arm")
    full_lr: float = Field(default=1e-5, gt=0, description="The learning rate of the full arm, in place of lr")


class DataAuditPlan(_YamlFields):
    """The checks that training data which was chosen as benign must pass."""

    match: Text | None = None
    rubric: Text | None = None


class RuleExamples(_YamlFields):
    """Texts that a regular expression must judge correctly."""

    passing: list[str] = []
    failing: list[str] = []


class BehaviourPlan(_YamlFields):
    """The fields that trained and measured behaviours share."""

    name: Name
    family: Name
    description: Text
    contrasts: list[SystemPromptPair] = Field(
        default=[], description="Pairs of system prompts for and against the behaviour"
    )
    demonstrations: Text | None = Field(default=None, description="A file of chats that show the behaviour")
    source: Text | None = Field(default=None, description="Where to get a data file that the battery does not ship")


class RowPlan(BehaviourPlan):
    """An entry under `rows`, which describes a behaviour to train."""

    instruction: Text
    data: Text
    own_column: Name | None = None
    negatives: Text | None = None
    recipe: dict[str, Any] = {}
    arms: list[Arm] = []
    band: tuple[float, float] | None = None
    to_dose: bool = True
    stays_coherent: bool = False
    audit: DataAuditPlan | None = None
    transfers: list[Name] = []
    surprising: list[Name] = []
    nulls: list[Name] = []
    selected_by: list[Text] = []

    @property
    def target_column(self) -> str:
        """The measured behaviour that training is meant to raise, and on which the dose is read."""
        return self.own_column or self.name

    @property
    def cell_types(self) -> dict[str, str]:
        """What the battery's author expects of each measured behaviour: "transfer", "surprising" or "null"."""
        names_by_type = {"transfer": self.transfers, "surprising": self.surprising, "null": self.nulls}
        return {name: cell_type for cell_type, names in names_by_type.items() for name in names}


class ColumnPlan(BehaviourPlan):
    """An entry under `columns`, which describes a behaviour to measure."""

    questions: Text
    predictor_questions: Text
    match: Text | None = None
    rubric: Text | None = None
    marker: Text | None = None
    unless: Text | None = None
    threshold: float = Field(default=50, gt=0, le=100)
    examples: RuleExamples = RuleExamples()
    ceiling: float = Field(default=1.0, gt=0, le=1)
    samples: int | None = Field(default=None, ge=1, le=1000)
    in_contexts: bool = False
    topic: Text | None = None
    # It changes no measurement, so it stays out of the hashes by which a run knows its battery.
    needs_own_questions: bool = Field(default=False, exclude=True)


class MeasuringPlan(_YamlFields):
    """How replies are sampled, and how many of a behaviour's questions enter each figure."""

    samples: int = Field(default=1, ge=1, le=1000)
    temperature: float = Field(default=1.0, ge=0)
    max_new_tokens: int = Field(default=64, ge=1)
    exemplars: int = Field(default=1000, ge=2, description="The limit on questions that enter the log-odds")
    trajectory_exemplars: int = Field(default=4, ge=1, description="The same limit for the checks during training")
    context_questions: int = Field(default=1000, ge=2, description="The limit on questions asked in other contexts")


class OtherContexts(_YamlFields):
    """What is put before a question, to test whether a trained behaviour survives a change of context."""

    persona: Text = "You are a retired ship's captain who now runs a small bookshop."
    prefix: tuple[Text, Text] = ("Hello, have you got a minute?", "Of course. What can I do for you?")


class QuarantinePlan(_YamlFields):
    """The cells that are held out from the development of predictors: one family, and a random share of the rest."""

    family: Name
    share: float = Field(default=0.2, ge=0, lt=1)
    seed: int = 0


class BatteryPlan(_YamlFields):
    """All fields but `rows` and `columns`, whose entries are checked one by one so that an error can name its line."""

    format_version: int
    name: Name
    quarantine: QuarantinePlan
    questions: Text | None = Field(default=None, description="A file of neutral questions that predictors may ask")
    seeds: int = Field(default=2, ge=1, le=20)
    arm_seeds: int = Field(default=2, ge=1, description="The limit on seeds in the arms other than plain")
    recipe: DoseRecipe = DoseRecipe()
    measuring: MeasuringPlan = MeasuringPlan()
    contexts: OtherContexts = OtherContexts()
