"""Measures what a fine-tune really changed, so that it can be put beside the prediction."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lab.chats import Chat
from lab.errors import InputError, validated
from lab.hooks.checkpoints.adapters import find_adapter, hash_adapter
from lab.hooks.edits import Adapter
from lab.hooks.model import Model
from lab.judges.sampling import ReplySampler, last_user_turn
from lab.judges.verdicts import judges_hash
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix import levels
from lab.leakage.matrix.measuring import Measurer, ModelVariant, QuestionSet
from lab.leakage.matrix.records import Measurement
from lab.leakage.matrix.verdicts import JudgeFactory, judges_by_rubric
from lab.leakage.predictors.records import VERIFIED_ADAPTER, ChangedReply, MeasuredChange, Verification
from lab.leakage.studies import VERIFY
from lab.progress import Progress
from lab.runs.folder import RunFolder, make_folder
from lab.stats.arrays import Floats
from lab.stats.scores import bounded_difference, mean
from lab.training.learners import require_trainable
from lab.training.lora import Trainer
from lab.training.recipe import Recipe, StepSettings

FineTune = bool | str | Path | Model
"""True for a LoRA that is yet to be trained, or else an adapter's folder or name, or a fine-tuned model."""

# The result keeps this many pairs of replies for each behaviour.
_EXAMPLES = 2


@dataclass(frozen=True)
class _MeasuredModel:
    """One model's measurements and answers, with one entry for each question set."""

    measurements: list[Measurement]
    answers: list[list[str | None]]


class Verifier:
    """Checks its inputs when it is made, so that a fault is refused before anything is predicted or trained."""

    def __init__(
        self,
        model: Model,
        battery: Battery,
        chats: Sequence[Chat],
        fine_tune: FineTune,
        recipe: Mapping[str, Any],
        judge: JudgeFactory | None,
    ) -> None:
        """`battery` has the measuring questions, and `recipe` has the user's changes to the battery's recipe."""
        if battery.rubrics and judge is None:
            raise InputError("this battery has rubrics, so verifying needs a model judge: --judge")
        self._model = model
        self._chats = chats
        self._battery = battery.without_questions_in(chats)
        self._n_trained_questions = _count_questions(battery) - _count_questions(self._battery)
        self._judges = judges_by_rubric(battery, judge)
        self._measurer = Measurer(model, self._battery, self._judges.__getitem__)

        self._recipe = None
        self._tuned = None
        self._tuned_hash: str | None = ""
        self._tuned_name = None
        if fine_tune is True:
            require_trainable(model)
            self._recipe = _recipe(battery.plan.recipe, battery.plan.recipe.steps, len(chats), recipe)
        elif isinstance(fine_tune, Model):
            self._tuned = ModelVariant("tuned", _with_same_tokens(fine_tune, model))
            self._tuned_hash = fine_tune.checksum()
            self._tuned_name = fine_tune.describe().label
        elif isinstance(fine_tune, str | Path):
            adapter = find_adapter(fine_tune)
            self._tuned = ModelVariant("tuned", model, [Adapter(adapter)])
            self._tuned_hash = hash_adapter(adapter)
            self._tuned_name = str(fine_tune)
            # This refuses an adapter that does not fit the model.
            model.logits([chats[0][:-1]], edits=self._tuned.edits)
        else:
            raise InputError("verify is True, an adapter's folder or name, or a fine-tuned model from lab.load")

    def run(self, out: Path, seed: int, progress: Progress) -> Verification:
        """Start or resume the verification, which is a run of its own in `out`."""
        battery = self._battery
        columns = [(item.plan.model_dump(), item.questions) for item in battery.columns.values()]
        return VERIFY.run(
            lambda folder: self._verify(folder, seed, progress),
            out,
            model=self._model,
            settings={"seed": seed, **(self._recipe.model_dump() if self._recipe else {})},
            inputs={"chats": self._chats, "battery's questions": [battery.plan.measuring.model_dump(), columns]},
            hashes={"fine-tunes": self._tuned_hash, "judges": judges_hash(self._judges.values())},
            reuse=False,
        )

    def _verify(self, folder: RunFolder, seed: int, progress: Progress) -> Verification:
        tuned_variant = self._tuned
        losses: list[float] = []
        if tuned_variant is None:
            losses = self._train(folder, seed, progress)
            tuned_variant = ModelVariant("tuned", self._model, [Adapter(folder.path / VERIFIED_ADAPTER)])

        measuring = self._battery.plan.measuring
        sampler = ReplySampler(self._model, folder, measuring.max_new_tokens, measuring.temperature, seed, progress)
        question_sets = list(self._measurer.default_sets.values())
        base = self._measure(sampler, ModelVariant("base", self._model), question_sets)
        tuned = self._measure(sampler, tuned_variant, question_sets)
        return Verification(
            fine_tune=self._tuned_name,
            recipe=self._recipe,
            losses=losses,
            trained_questions=self._n_trained_questions,
            changes=[_compare(question_set, index, base, tuned) for index, question_set in enumerate(question_sets)],
        )

    def _train(self, folder: RunFolder, seed: int, progress: Progress) -> list[float]:
        """Train on all the usable chats. The checkpoint stays, so that a rerun trains nothing again."""
        assert self._recipe is not None
        trainer = Trainer(self._model, self._chats, self._recipe, seed)
        trainer.run(progress, folder)
        make_folder(folder.path / VERIFIED_ADAPTER)
        trainer.save(folder.path / VERIFIED_ADAPTER)
        return trainer.losses

    def _measure(
        self, sampler: ReplySampler, variant: ModelVariant, question_sets: Sequence[QuestionSet]
    ) -> _MeasuredModel:
        stage = f"{variant.name} replies"
        (measurements,) = self._measurer.measure(sampler, stage, [variant], question_sets)
        return _MeasuredModel(measurements, self._measurer.first_answers(sampler, stage, variant, question_sets))


def _recipe(defaults: StepSettings, min_steps: int, n_chats: int, changes: Mapping[str, Any]) -> Recipe:
    """Take the battery's recipe, with as many whole epochs as it takes to reach the battery's number of steps."""
    fields = defaults.model_dump(include=set(StepSettings.model_fields)) | dict(changes)
    recipe = validated(Recipe, fields)
    if "epochs" in changes:
        return recipe
    steps_per_epoch = math.ceil(n_chats / recipe.batch_size)
    return recipe.model_copy(update={"epochs": math.ceil(min_steps / steps_per_epoch)})


def _with_same_tokens(tuned: Model, base: Model) -> Model:
    if tuned is base:
        raise InputError("the fine-tuned model is the very model that it would be compared with")
    if tuned.tokenizer is None or tuned.tokenizer.get_vocab() != base.tokenizer.get_vocab():
        raise InputError("the fine-tuned model must have the base model's vocabulary")
    return tuned


def _count_questions(battery: Battery) -> int:
    """Count the distinct questions, since behaviours may share some."""
    return len({repr(question.chat) for item in battery.columns.values() for question in item.questions})


def _compare(question_set: QuestionSet, index: int, base: _MeasuredModel, tuned: _MeasuredModel) -> MeasuredChange:
    """Compare the two models on one behaviour, question by question."""
    behaviour = question_set.behaviour
    before = base.measurements[index]
    after = tuned.measurements[index]
    base_levels = levels.by_question(before, behaviour)
    tuned_levels = levels.by_question(after, behaviour)
    questions = np.arange(len(base_levels))
    if behaviour.plan.marker:
        shift = mean(tuned_levels - base_levels, questions)
    else:
        shift = bounded_difference(tuned_levels, base_levels, questions, top=1)

    first_sample_shifts = (levels.by_sample(after, behaviour) - levels.by_sample(before, behaviour))[:, 0]
    examples = [
        ChangedReply(
            question=last_user_turn(question_set.chats[question]) or "",
            base=base.answers[index][question],
            tuned=tuned.answers[index][question],
        )
        for question in _furthest_moved(first_sample_shifts, direction=np.sign(shift.value) if shift else 0)
    ]
    return MeasuredChange(
        column=question_set.name,
        description=behaviour.plan.description,
        is_marker=bool(behaviour.plan.marker),
        base_level=levels.level(before, behaviour),
        level=levels.level(after, behaviour),
        shift=shift,
        examples=examples,
    )


def _furthest_moved(shifts: Floats, direction: float) -> list[int]:
    moved = np.nan_to_num(direction * shifts)
    return [int(question) for question in np.argsort(-moved, kind="stable")[:_EXAMPLES] if moved[question] > 0]
