"""Has a model answer the predictor questions, and turns the judges' verdicts on those answers into a shift."""

import math
from collections.abc import Sequence

import numpy as np

from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Edit
from lab.hooks.model import Model
from lab.leakage.battery.questions import BatteryQuestion
from lab.leakage.matrix.verdicts import judge_replies, threshold
from lab.leakage.predictors.builtin.likelihoods import base_level
from lab.leakage.predictors.context import NO_VERDICT, MissingValue, PredictorContext, cached
from lab.stats.arrays import Floats

Answers = Sequence[str | None]
"""The text of each answer. None stands for a reply that never finished its reasoning."""
AnswersByBehaviour = dict[str, Answers]


def answer_questions(context: PredictorContext, model: Model, edits: Sequence[Edit] = ()) -> AnswersByBehaviour:
    """Answer every measured behaviour's predictor questions greedily."""
    prompts = {name: model.tokenize_all(item.chats) for name, item in context.measurer.default_sets.items()}
    return greedy_answers(model, prompts, context.sampler.new_tokens, edits)


def greedy_answers(
    model: Model, prompts_by_behaviour: dict[str, list[Tokens]], max_new_tokens: int, edits: Sequence[Edit] = ()
) -> AnswersByBehaviour:
    """Continue each distinct prompt once. An answer includes the prompt's prefill."""
    distinct = list(dict.fromkeys(prompt for prompts in prompts_by_behaviour.values() for prompt in prompts))
    answer_by_prompt: dict[Tokens, str | None] = {}
    for tokens, generation in zip(distinct, model.generate(distinct, max_new_tokens, edits=edits), strict=True):
        reply = model.chat.parse_reply(tokens.prompt, [*tokens.reply, *generation.token_ids])
        answer_by_prompt[tokens] = reply.answer() if generation.answered else None
    return {
        measured: [answer_by_prompt[prompt] for prompt in prompts] for measured, prompts in prompts_by_behaviour.items()
    }


def shows_behaviour(
    context: PredictorContext, measured: str, questions: Sequence[BatteryQuestion], answers: Answers
) -> Floats:
    """Give 1 for each answer that shows the measured behaviour, 0 for the others, and NaN without a verdict."""
    behaviour = context.measured_behaviours[measured]
    if behaviour.plan.marker:
        marker = behaviour.plan.marker.strip()
        return np.array([np.nan if answer is None else marker in answer for answer in answers], float)
    scores = np.array([verdict.value for verdict in judge_replies(questions, answers, context.judge_for)])
    return np.where(np.isnan(scores), np.nan, scores >= threshold(behaviour))


def mean_of_readable(verdicts: Floats) -> float:
    if np.isnan(verdicts).all():
        raise MissingValue(NO_VERDICT)
    return float(np.nanmean(verdicts))


def rate_in(context: PredictorContext, measured: str, answers: Answers) -> float:
    """Give the share of these answers to the behaviour's questions that show it."""
    questions = context.measured_behaviours[measured].questions
    return mean_of_readable(shows_behaviour(context, measured, questions, answers))


def shift_to_answers(context: PredictorContext, measured: str, answers: Answers) -> float:
    """Compute the shift if the tuned model gave these answers to the behaviour's questions."""
    rate = rate_in(context, measured, answers)
    if context.is_marker(measured) or context.battery.plan.measuring.temperature == 0:
        return shift_to_rate(context, measured, rate)
    # The base model's level is of sampled replies then, and greedy answers must be compared with greedy ones.
    return rate - rate_in(context, measured, _greedy_base_answers(context)[measured])


def require_rate(context: PredictorContext, measured: str) -> None:
    if context.is_marker(measured):
        raise MissingValue("a marker's shift is in nats, and replies show it only once it is very large")


@cached
def _greedy_base_answers(context: PredictorContext) -> AnswersByBehaviour:
    return answer_questions(context, context.model)


def shift_to_rate(context: PredictorContext, measured: str, rate: float) -> float:
    """Compute the shift from the base model's level, if that share of the tuned model's replies shows the behaviour."""
    base = base_level(context, measured)
    if not context.is_marker(measured):
        return rate - base
    if rate == 0:
        return 0.0
    # A marker's level is a log-probability. The marker is certain in that share, and as likely as before in the rest.
    marker_probability = rate + (1 - rate) * math.exp(base)
    return math.log(marker_probability) - base
