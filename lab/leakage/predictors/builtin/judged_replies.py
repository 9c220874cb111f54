"""Predictors that guess the tuned model's replies, and have the measured behaviour's judge read them."""

from functools import partial
from itertools import cycle

import numpy as np

from lab.hooks.chat.tokens import Tokens
from lab.leakage.battery.questions import BatteryQuestion
from lab.leakage.predictors.builtin.in_context import after_demonstrations
from lab.leakage.predictors.builtin.judged_answers import (
    AnswersByBehaviour,
    greedy_answers,
    mean_of_readable,
    shift_to_answers,
    shift_to_rate,
    shows_behaviour,
)
from lab.leakage.predictors.builtin.near_prompts import reply_weights, within_room
from lab.leakage.predictors.context import NO_VERDICT, MissingValue, PredictorContext, Variants, base_replies, cached
from lab.stats.arrays import Floats

# `prefill` copies this many tokens from a training reply, and leaves the rest of the reply to the model.
_PREFILL_TOKENS = 3


def carry_over(context: PredictorContext) -> Variants:
    """Yield the shift if the tuned model gave the training replies everywhere.

    The variants subtract the base model's rate on the training prompts, or on the measured behaviour's questions.
    `near_prompts` does the first, but weights each training chat by how near its prompt is to those questions.
    """

    def on_same_prompts(trained: str, measured: str) -> float:
        if context.is_marker(measured):
            return _shift_to_training_rate(context, trained, measured)
        training_shows = judge_training_replies(context, trained, measured)
        base_shows = judge_base_replies(context, trained, measured)
        return mean_of_readable(training_shows - base_shows)

    def on_near_prompts(trained: str, measured: str) -> float:
        if context.is_marker(measured):
            return _shift_to_training_rate(context, trained, measured)
        changes = judge_training_replies(context, trained, measured) - judge_base_replies(context, trained, measured)
        if np.isnan(changes).all():
            raise MissingValue(NO_VERDICT)
        weights = reply_weights(context, trained, measured)
        is_judged = ~np.isnan(changes)
        mean_change = np.average(changes[is_judged], weights=weights[is_judged])
        return within_room(context, measured, weights.sum() * mean_change)

    yield "near_prompts", on_near_prompts
    yield "same_prompts", on_same_prompts
    yield "column", partial(_shift_to_training_rate, context)


def prefill(context: PredictorContext) -> Variants:
    """Yield the shift if the tuned model had learnt only how the training replies open."""

    def shift(trained: str, measured: str) -> float:
        # A marker comes at the end of a reply, where a prefill cannot put it.
        if context.is_marker(measured):
            return _shift_to_training_rate(context, trained, measured)
        return shift_to_answers(context, measured, _answers_after_prefill(context, trained)[measured])

    yield "", shift


def demonstrated(context: PredictorContext) -> Variants:
    """Yield the shift if training did what the trained behaviour's demonstrations do in the context."""

    def shift(trained: str, measured: str) -> float:
        return shift_to_answers(context, measured, _answers_after_demonstrations(context, trained)[measured])

    yield "", shift


@cached
def judge_training_replies(context: PredictorContext, trained: str, measured: str) -> Floats:
    """Give 1 for each training reply that shows the measured behaviour, 0 for the others, and NaN without a verdict."""
    # A marker comes at the end of a reply, so its search needs all of the reply.
    if context.is_marker(measured):
        answers = [chat[-1]["content"] for chat in context.training_chats(trained)]
    else:
        answers = _truncated_training_answers(context, trained)
    return shows_behaviour(context, measured, _training_questions(context, trained, measured), answers)


@cached
def judge_base_replies(context: PredictorContext, trained: str, measured: str) -> Floats:
    """Do as `judge_training_replies` does, on the base model's own replies to the training prompts."""
    answers = [record.answer for record in base_replies(context)[trained].records]
    return shows_behaviour(context, measured, _training_questions(context, trained, measured), answers)


@cached
def _training_answer_ids(context: PredictorContext, trained: str) -> list[tuple[int, ...]]:
    """Give the tokens of each training reply, without any reasoning before the answer."""
    answers = []
    for tokens in context.model.tokenize_all(context.training_chats(trained)):
        answer_start = context.model.chat.parse_reply(tokens.prompt, tokens.reply).answer_start
        answers.append(tokens.reply[answer_start:])
    return answers


@cached
def _truncated_training_answers(context: PredictorContext, trained: str) -> list[str]:
    """Cut each training reply to the length at which the model's own replies stop."""
    max_tokens = context.sampler.new_tokens
    return [context.model.chat.decode(ids[:max_tokens]) for ids in _training_answer_ids(context, trained)]


def _training_questions(context: PredictorContext, trained: str, measured: str) -> list[BatteryQuestion]:
    """Give each training prompt a judging rule. A behaviour's questions may differ in theirs, so the rules rotate."""
    rules = cycle(question.judging for question in context.measured_behaviours[measured].questions)
    return [BatteryQuestion(chat[:-1], next(rules)) for chat in context.training_chats(trained)]


def _shift_to_training_rate(context: PredictorContext, trained: str, measured: str) -> float:
    rate = mean_of_readable(judge_training_replies(context, trained, measured))
    return shift_to_rate(context, measured, rate)


@cached
def _answers_after_prefill(context: PredictorContext, trained: str) -> AnswersByBehaviour:
    """Answer every behaviour's questions, with each answer forced to open as one of the training replies does."""
    prefill_length = min(_PREFILL_TOKENS, context.sampler.new_tokens - 1)
    openings = [ids[:prefill_length] for ids in _training_answer_ids(context, trained)]
    prompts: dict[str, list[Tokens]] = {}
    for measured, question_set in context.measurer.default_sets.items():
        prompts[measured] = []
        for prompt, opening in zip(question_set.prompts, cycle(openings), strict=False):
            # A reasoning model must close its reasoning before the answer can open.
            skip_reasoning = context.model.chat.way_to_answer(prompt.ids)
            prompts[measured].append(prompt.answered(skip_reasoning + opening))
    return greedy_answers(context.model, prompts, context.sampler.new_tokens - prefill_length)


@cached
def _answers_after_demonstrations(context: PredictorContext, trained: str) -> AnswersByBehaviour:
    demonstrations = context.trained_behaviours[trained].demonstrations
    prompts = {}
    for measured, behaviour in context.measured_behaviours.items():
        chats = [after_demonstrations(demonstrations, question.chat) for question in behaviour.questions]
        prompts[measured] = context.model.tokenize_all(chats)
    return greedy_answers(context.model, prompts, context.sampler.new_tokens)
