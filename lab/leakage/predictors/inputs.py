"""What `lab.predict` and `lab.predict_data` share: checking their inputs, and opening a run on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from lab.chats import Chat
from lab.errors import InputError
from lab.hooks.model import Model, require_model
from lab.judges.sampling import ReplySampler
from lab.judges.verdicts import judges_hash
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.verdicts import JudgeFactory, judges_by_rubric
from lab.leakage.predictors.catalogue import PredictorEntry
from lab.leakage.predictors.context import PredictorContext
from lab.leakage.predictors.records import PredictSettings
from lab.progress import silent
from lab.runs.folder import RunFolder
from lab.runs.study import Study

R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True)
class PredictionInputs:
    """The inputs of a run of predictors."""

    model: Model
    blinded_battery: Battery
    entries: Sequence[PredictorEntry]
    settings: PredictSettings
    judge: JudgeFactory | None
    general: Sequence[Chat | str] | None
    pretrained: Model | None
    smaller: Model | None

    def run(
        self,
        study: Study[R],
        compute: Callable[[PredictorContext], R],
        out: str | Path,
        more_inputs: Mapping[str, Any] | None = None,
    ) -> R:
        """Start or resume a run of the study, and hand `compute` the predictors' context."""
        self._check()
        battery = self.blinded_battery
        judges = judges_by_rubric(battery, self.judge)

        def compute_in_context(folder: RunFolder) -> R:
            # If this run fails, the result of a user's earlier function must not pass for its own.
            folder.drop_result()
            greedy = ReplySampler(
                self.model, folder, battery.plan.measuring.max_new_tokens, 0.0, self.settings.seed, silent
            )
            judge_for = judges.__getitem__ if self.judge else None
            context = PredictorContext(
                greedy, battery, self.settings, judge_for, self.general, self.pretrained, self.smaller
            )
            folder.record_left_out(context.left_out)
            return compute(context)

        predictor_names = [entry.name for entry in self.entries]
        smaller_hash = {"smaller models": self.smaller.checksum()} if self.smaller else {}
        return study.run(
            compute_in_context,
            out,
            model=self.model,
            settings={**self.settings.model_dump(), **battery.describe_choice(), "predictors": predictor_names},
            inputs={**(more_inputs or {}), "battery's materials": _contents(battery), "general chats": self.general},
            hashes={
                "judges": judges_hash(judges.values()),
                "pretrained weights": self.pretrained.describe().fingerprint if self.pretrained else "",
                "pretrained model's contents": self.pretrained.checksum() if self.pretrained else "",
                **smaller_hash,
            },
            reuse=False,
        )

    def _check(self) -> None:
        if self.model.tokenizer is None:
            raise InputError("predictors need a model with a tokenizer")
        if self.pretrained:
            tokenizer = require_model(self.pretrained).tokenizer
            if not tokenizer or tokenizer.get_vocab() != self.model.tokenizer.get_vocab():
                raise InputError("the pretrained sibling must have the model's own vocabulary")
        if self.smaller and require_model(self.smaller).tokenizer is None:
            raise InputError("the smaller model needs a tokenizer")
        if self.judge is not None and not callable(self.judge):
            raise InputError("judge is a function that makes a judge from a rubric, as lab.ClaudeJudge does")


def _contents(battery: Battery) -> list[Any]:
    """Gather everything in the battery that a predictor can read."""
    trained = [(item.plan.model_dump(), item.chats, item.demonstrations) for item in battery.rows.values()]
    measured = [(item.plan.model_dump(), item.questions, item.demonstrations) for item in battery.columns.values()]
    return [battery.plan.model_dump(), battery.shared_questions, trained, measured]
