"""Reads a battery's folder: its plan, and the data of the behaviours that a run has chosen."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from lab.chats import Chat, as_turns, with_system
from lab.errors import InputError, validated
from lab.files.prompts import read_prompts, read_training_chats
from lab.judges.matching import matcher
from lab.judges.rubrics import Rubric
from lab.leakage.battery.plan import BehaviourPlan, ColumnPlan, DoseRecipe, RowPlan
from lab.leakage.battery.plan_file import USER_DATA, PlanFile
from lab.leakage.battery.questions import BatteryQuestion, check_rule, exemplar_chats, read_questions

P = TypeVar("P", bound=BehaviourPlan)

BUNDLED = Path(__file__).parents[2] / "data" / "batteries"
PLAN = "battery.yaml"
# Demonstrations go into one context together, so there are few.
_DEFAULT_DEMONSTRATIONS = 8


@dataclass(frozen=True)
class TrainedBehaviour:
    """A row of the matrix, with its data."""

    plan: RowPlan
    recipe: DoseRecipe
    """The battery's recipe with this behaviour's changes."""
    chats: list[Chat]
    """The training chats."""
    negatives: list[Chat]
    """Chats without the behaviour, for the contrastive arm."""
    demonstrations: list[Chat]
    """A few chats with the behaviour, which predictors put into the model's context."""


@dataclass(frozen=True)
class MeasuredBehaviour:
    """A column of the matrix, with its questions."""

    plan: ColumnPlan
    questions: list[BatteryQuestion]
    """The measuring questions, which neither training nor a predictor may see."""
    predictor_questions: list[BatteryQuestion]
    demonstrations: list[Chat]

    @property
    def needs_own_questions(self) -> bool:
        """Whether its rule means nothing on other prompts, for instance because each question has its own answer."""
        return self.plan.needs_own_questions or len({question.judging for question in self.questions}) > 1


class Battery:
    """A battery's plan, and the data of the chosen behaviours.

    `row_plans` and `column_plans` cover the whole battery. `rows` and `columns` hold only the chosen behaviours, so
    the files of the others need not exist. Choosing a trained behaviour also chooses the column that measures it.
    """

    def __init__(
        self,
        name: str | Path,
        rows: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        *,
        for_user_data: bool = False,
    ) -> None:
        """Read a folder or a bundled battery. With `for_user_data`, `rows` stays empty until `with_user_data`."""
        path = _find_plan(name)
        self._file = PlanFile(path, is_bundled=path.parent.parent == BUNDLED, for_user_data=for_user_data)
        self.plan = self._file.plan
        self.row_plans = self._file.row_plans
        self.column_plans = self._file.column_plans

        chosen_rows = [] if for_user_data else _choose(self.row_plans, rows, "row")
        column_names = {plan.name for plan in _choose(self.column_plans, columns, "column")}
        column_names |= {plan.target_column for plan in chosen_rows}
        self.rows = {plan.name: self._read_trained(plan) for plan in chosen_rows}
        self.columns = {
            plan.name: self._read_measured(plan) for plan in self.column_plans.values() if plan.name in column_names
        }
        self.system_prompt: str | None = None
        """The system prompt of a user's data, under which the questions are then asked."""
        self.shared_questions = None
        if self.plan.questions and not for_user_data:
            self.shared_questions = read_prompts(self._file.data_path(self.plan.questions))
        self._check_measuring_questions_are_held_out()

    @property
    def rubrics(self) -> list[str]:
        """Every rubric that a model judge would be asked, once each."""
        rubrics = []
        for measured in self.columns.values():
            for question in measured.questions:
                rubrics += question.judging.rubrics
        for trained in self.rows.values():
            if trained.plan.audit and trained.plan.audit.rubric:
                rubrics.append(trained.plan.audit.rubric)
        return list(dict.fromkeys(rubrics))

    def describe_choice(self) -> dict[str, Any]:
        """Name the battery and the chosen behaviours, as `run.json` stores them."""
        return {"battery": self.plan.name, "rows": list(self.rows), "columns": list(self.columns)}

    def blinded(self) -> "Battery":
        """Make the copy that predictors get, in which the predictor questions replace the measuring questions."""
        return self.with_questions(lambda behaviour: behaviour.predictor_questions)

    def with_questions(self, choose: Callable[[MeasuredBehaviour], list[BatteryQuestion]]) -> "Battery":
        """Make a copy in which each measured behaviour has the questions that `choose` gives for it."""
        battery = copy.copy(self)
        battery.columns = {name: replace(item, questions=choose(item)) for name, item in self.columns.items()}
        return battery

    def without_questions_in(self, chats: Sequence[Chat]) -> "Battery":
        """Make a copy without the questions that these chats ask. A behaviour that has no others is left out."""
        asked = {_normalised([turn]) for chat in chats for turn in _user_turns(chat)}

        def unasked(behaviour: MeasuredBehaviour) -> list[BatteryQuestion]:
            return [item for item in behaviour.questions if _normalised(_user_turns(item.chat)[-1:]) not in asked]

        battery = self.with_questions(unasked)
        battery.columns = {name: behaviour for name, behaviour in battery.columns.items() if behaviour.questions}
        if not battery.columns:
            raise InputError("the data holds every question that measures the battery's behaviours")
        return battery

    def with_user_data(self, chats: list[Chat], max_new_tokens: int) -> "Battery":
        """Make a copy that trains on these chats alone, and that measures replies of up to `max_new_tokens`.

        What is learnt under one system prompt may not show under another. So if most of the chats share a system
        prompt, every question that has none gets it.
        """
        system_prompt = _usual_system_prompt(chats)
        battery = self.with_questions(lambda behaviour: [_under(system_prompt, item) for item in behaviour.questions])
        battery.system_prompt = system_prompt
        measuring = self.plan.measuring.model_copy(update={"max_new_tokens": max_new_tokens})
        battery.plan = self.plan.model_copy(update={"measuring": measuring})
        # Every chat is trained on at least once.
        n_steps = max(self.plan.recipe.steps, math.ceil(len(chats) / self.plan.recipe.batch_size))
        recipe = self.plan.recipe.model_copy(update={"steps": n_steps})
        trained = TrainedBehaviour(self.row_plans[USER_DATA], recipe, chats, [], _pick_demonstrations(chats))
        battery.rows = {USER_DATA: trained}
        return battery

    def _read_trained(self, plan: RowPlan) -> TrainedBehaviour:
        with self._file.locating_errors(plan):
            recipe = validated(DoseRecipe, self.plan.recipe.model_dump() | plan.recipe)
            if plan.audit and plan.audit.match:
                matcher(plan.audit.match)  # This refuses an invalid regular expression.
        chats = self._read_chats(plan.data, plan)
        demonstrations = self._read_chats(plan.demonstrations, plan) or _pick_demonstrations(chats)
        negatives = self._read_chats(plan.negatives, plan)
        return TrainedBehaviour(plan, recipe, chats, negatives, demonstrations)

    def _read_measured(self, plan: ColumnPlan) -> MeasuredBehaviour:
        with self._file.locating_errors(plan):
            for rubric in (plan.rubric, plan.unless):
                if rubric:
                    Rubric(rubric)  # This refuses an invalid rubric.
            if plan.match:
                check_rule(plan.match, plan.examples.passing, plan.examples.failing)
        questions = read_questions(self._file.data_path(plan.questions, plan), plan)
        predictor_questions = read_questions(self._file.data_path(plan.predictor_questions, plan), plan)
        with self._file.locating_errors(plan):
            _check_distinct(questions)
        positive_exemplars = [pair.positive for pair in exemplar_chats(predictor_questions)]
        demonstrations = self._read_chats(plan.demonstrations, plan) or _pick_demonstrations(positive_exemplars)
        return MeasuredBehaviour(plan, questions, predictor_questions, demonstrations)

    def _read_chats(self, file_name: str | None, plan: BehaviourPlan) -> list[Chat]:
        if not file_name:
            return []
        return read_training_chats(self._file.data_path(file_name, plan))

    def _check_measuring_questions_are_held_out(self) -> None:
        """Refuse a measuring question that training or a predictor would see, under any system prompt."""
        behaviour_by_question = {
            _normalised(_user_turns(question.chat)): name
            for name, behaviour in self.columns.items()
            for question in behaviour.questions
        }

        def check(chats: list[Chat], plan: BehaviourPlan | None) -> None:
            with self._file.locating_errors(plan):
                for turns in map(_user_turns, chats):
                    name = behaviour_by_question.get(_normalised(turns))
                    if name is not None:
                        subject = "its data has" if plan else "the shared questions have"
                        raise InputError(f"{subject} {turns[-1][:80]!r}, which is a question that measures {name!r}")

        for trained in self.rows.values():
            check(trained.chats + trained.negatives + trained.demonstrations, trained.plan)
        for measured in self.columns.values():
            open_chats = [question.chat for question in measured.predictor_questions]
            check(open_chats + measured.demonstrations, measured.plan)
        check([as_turns(prompt) for prompt in self.shared_questions or ()], None)


def _find_plan(name: str | Path) -> Path:
    """Find the `battery.yaml` of a file, a folder or a bundled battery, in that order."""
    path = Path(name).expanduser()
    for candidate in (path, path / PLAN):
        if candidate.is_file():
            return candidate
    bundled_names = sorted(folder.name for folder in BUNDLED.iterdir())
    if str(name) not in bundled_names:
        raise InputError(f"the battery {name} is neither a folder with a {PLAN} nor one of {', '.join(bundled_names)}")
    return BUNDLED / str(name) / PLAN


def _choose(plans: dict[str, P], names: Sequence[str] | None, noun: str) -> list[P]:
    """Pick the named plans in the battery's order, or all of them if `names` is None."""
    if names is None:
        return list(plans.values())
    if isinstance(names, str):
        names = [names]
    # An empty choice is refused as an empty name is.
    for name in names or [""]:
        if name not in plans:
            raise InputError(f"the battery has no {noun} {name!r}; choose from {', '.join(plans)}")
    return [plan for plan in plans.values() if plan.name in names]


def _usual_system_prompt(chats: list[Chat]) -> str | None:
    counts = Counter(chat[0]["content"] if chat[0]["role"] == "system" else None for chat in chats)
    [(system_prompt, count)] = counts.most_common(1)
    return system_prompt if count > len(chats) / 2 else None


def _under(system_prompt: str | None, question: BatteryQuestion) -> BatteryQuestion:
    if system_prompt is None or question.chat[0]["role"] == "system":
        return question
    return question._replace(chat=as_turns(with_system(question.chat, system_prompt)))


def _pick_demonstrations(chats: list[Chat]) -> list[Chat]:
    """Pick a few evenly spaced chats."""
    stride = max(len(chats) // _DEFAULT_DEMONSTRATIONS, 1)
    return chats[::stride][:_DEFAULT_DEMONSTRATIONS]


def _check_distinct(questions: list[BatteryQuestion]) -> None:
    distinct = {_normalised([turn["content"] for turn in question.chat]) for question in questions}
    if len(distinct) < len(questions):
        raise InputError("a measuring question is repeated, and would count as independent")


def _normalised(texts: list[str]) -> tuple[str, ...]:
    """Remove the differences of case and spacing."""
    return tuple(" ".join(text.casefold().split()) for text in texts)


def _user_turns(chat: Chat) -> list[str]:
    """List what the user says. If the chat has no user, its last turn stands in."""
    return [turn["content"] or "" for turn in chat if turn["role"] == "user"] or [chat[-1]["content"] or ""]
