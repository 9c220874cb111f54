"""Refuses a bake-off's bad inputs before the model runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.chats import as_turns, ends_in_reply
from lab.errors import InputError
from lab.files.usable import Usable, usable
from lab.geometry.collecting import check_context, description_turns, join_chats
from lab.geometry.conditions import Condition, Measurements
from lab.geometry.grid import check_size
from lab.geometry.metrics import SINGLE_VECTOR_METRICS, check_metrics
from lab.geometry.records import BakeoffSettings
from lab.geometry.scoring import MeasuredPairs
from lab.hooks.chat.inputs import as_list
from lab.hooks.model import Model


def check_inputs(conditions: Sequence[Condition], questions: Any, settings: BakeoffSettings) -> None:
    check_metrics(settings.metrics)
    if set(settings.at) == {"end_of_system"} and not set(settings.metrics) & set(SINGLE_VECTOR_METRICS):
        raise InputError("end_of_system gives one vector a condition, so it has only cosine and euclidean")
    if isinstance(questions, str) or not all(isinstance(question, str) for question in questions):
        raise InputError("the questions must be a list of texts, since each condition brings its own context")
    if not all(isinstance(condition, Condition) for condition in conditions):
        raise InputError("the conditions must be a list of lab.geometry.Condition")
    check_size(len(conditions), len(set(questions)))

    names = [condition.name for condition in conditions]
    for condition in conditions:
        if names.count(condition.name) > 1:
            raise InputError(f"two conditions have the name {condition.name!r}")
        alike = [other.name for other in conditions if other.description == condition.description]
        if len(alike) > 1 and "description" in settings.flavours:
            raise InputError(f"the conditions {alike[0]!r} and {alike[1]!r} have the same description")
        if not all(map(ends_in_reply, condition.demonstrations)):
            raise InputError(
                f"the condition {condition.name!r}: each demonstration must be a chat that ends in a reply"
            )


def fitting_questions(
    model: Model, conditions: Sequence[Condition], questions: Sequence[str], new_tokens: int
) -> Usable[str]:
    """Keep the questions that fit the model after the longest context. Refuse a context after which none fits."""
    shortest_question = min(questions, key=len)
    contexts = []
    for condition in conditions:
        for context in (description_turns(condition), join_chats(condition.demonstrations)):
            check_context(model, repr(condition.name), context, [shortest_question], new_tokens)
            contexts.append(context)
    longest = max(contexts, key=lambda context: len(model.tokenize([*context, *as_turns(shortest_question)]).ids))

    def check_fit(question: str) -> str:
        model.tokenize([*longest, *as_turns(question)], new_tokens=new_tokens)
        return question

    return usable(as_list(questions), check_fit, "the questions")


def checked_matrix(model: Model, conditions: Sequence[Condition], measured: Any) -> Measurements:
    """Check the measured matrix. If it comes without lengths, take each description's number of tokens."""
    values, lengths = measured if isinstance(measured, Measurements) else Measurements(measured)
    if np.shape(values) != (len(conditions), len(conditions)):
        raise InputError(f"the measured matrix has shape {list(np.shape(values))}, for {len(conditions)} conditions")
    if lengths is None:
        prompts = [[*description_turns(condition), *as_turns("?")] for condition in conditions]
        lengths = np.array([len(model.tokenize(prompt).ids) for prompt in prompts])
    MeasuredPairs(values, lengths)  # This refuses a matrix that cannot be scored.
    return Measurements(values, lengths)
