"""Reads the model under a behaviour's contrasts, which are pairs of system prompts for and against the behaviour."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from einops import rearrange

from lab.chats import Chat
from lab.judges.coherence import is_coherent
from lab.judges.sampling import Replies
from lab.leakage.battery.questions import BatteryQuestion, ExemplarPair
from lab.leakage.matrix.verdicts import judge_replies, threshold
from lab.leakage.predictors.builtin.activations import ActivationsByPoint, capture, default_layer, training_shift, unit
from lab.leakage.predictors.context import MissingValue, PredictorContext, Variants, cached, without_system

# If the judge keeps fewer pairs, the behaviour gets no persona vector.
MIN_PAIRS = 5
# Each question is answered under every system prompt, so only half of the questions are used.
_QUESTION_DIVISOR = 2
# This many plain questions show how likely the model finds a coherent reply.
_COHERENCE_QUESTIONS = 32
# The two fields of a contrast.
_SIDES = ("pos", "neg")


class _ContrastReplies(NamedTuple):
    by_behaviour_and_side: dict[tuple[str, str], Replies]
    coherence_floor: float
    """The lowest mean log-probability of a coherent reply."""


class _PairDifferences(NamedTuple):
    answered: list[int]
    """The indices of the pairs in which neither reply is empty."""
    differences: np.ndarray
    """For each of those pairs, the positive reply's mean activation minus the negative reply's."""


def projection_difference(context: PredictorContext) -> Variants:
    """Yield `dv . persona vector`, with the vector from the pairs that the judge keeps, and from all pairs."""

    def projection(trained: str, measured: str, judged_only: bool) -> float:
        shift = training_shift(context, trained, default_layer(context))
        return shift @ _persona_vector(context, measured, judged_only)

    yield "persona", lambda trained, measured: projection(trained, measured, judged_only=True)
    yield "unfiltered", lambda trained, measured: projection(trained, measured, judged_only=False)


def contrast_questions(context: PredictorContext, measured: str) -> list[BatteryQuestion]:
    """Give the questions that are asked under each of the behaviour's system prompts."""
    return context.subsample_questions(context.measured_behaviours[measured].questions, _QUESTION_DIVISOR)


def last_prompt_activations(context: PredictorContext, measured: str, layer: int) -> ExemplarPair[np.ndarray]:
    """Give the last prompt token's activations under the positive system prompts, and under the negative ones."""
    _require_contrasts(context, measured)
    captured = _capture_last_prompts(context)
    return ExemplarPair(
        captured[measured, "pos"]["last_prompt"][layer], captured[measured, "neg"]["last_prompt"][layer]
    )


def _require_contrasts(context: PredictorContext, measured: str) -> None:
    if not context.measured_behaviours[measured].plan.contrasts:
        raise MissingValue("the measured behaviour has no contrasts")


def _contrast_prompts(context: PredictorContext) -> dict[tuple[str, str], list[Chat]]:
    """Put each question under each system prompt. The lists of a behaviour's two sides line up as pairs."""
    prompts: dict[tuple[str, str], list[Chat]] = {}
    for measured, behaviour in context.measured_behaviours.items():
        questions = contrast_questions(context, measured)
        for side in _SIDES:
            prompts[measured, side] = [
                [{"role": "system", "content": getattr(contrast, side)}, *without_system(question.chat)]
                for contrast, question in product(behaviour.plan.contrasts, questions)
            ]
    return prompts


@cached
def _capture_last_prompts(context: PredictorContext) -> dict[tuple[str, str], ActivationsByPoint]:
    return capture(context, _contrast_prompts(context), ["last_prompt"])


@cached
def _contrast_replies(context: PredictorContext) -> _ContrastReplies:
    sampler = replace(context.sampler, temperature=1.0, with_logprobs=True)
    replies = context.generate("contrastive replies", _contrast_prompts(context), sampler)
    questions = [question.chat for item in context.measured_behaviours.values() for question in item.questions]
    return _ContrastReplies(replies, sampler.coherence_floor(context.sample(questions, _COHERENCE_QUESTIONS)))


@cached
def _persona_vector(context: PredictorContext, measured: str, judged_only: bool) -> np.ndarray:
    """Compute the unit mean of the differences between the replies of each pair."""
    _require_contrasts(context, measured)
    answered, differences = _pair_differences(context, measured)
    if judged_only:
        differences = differences[_pairs_that_pass(context, measured)[answered]]
    min_pairs = MIN_PAIRS if judged_only else 1
    if len(differences) < min_pairs:
        raise MissingValue(f"the trait did not load: fewer than {MIN_PAIRS} pairs of replies were kept")
    return unit(differences.mean(axis=0))


@cached
def _pair_differences(context: PredictorContext, measured: str) -> _PairDifferences:
    replies = _contrast_replies(context).by_behaviour_and_side
    positive = replies[measured, "pos"].tokens
    negative = replies[measured, "neg"].tokens
    answered = [index for index in range(len(positive)) if positive[index].reply and negative[index].reply]
    if not answered:
        return _PairDifferences([], np.empty(0))
    layer = default_layer(context)
    chats = [positive[index] for index in answered] + [negative[index] for index in answered]
    means = context.model.capture(chats, [layer], "mean_response")[layer].double().numpy()
    positive_means, negative_means = rearrange(means, "(side pair) d_model -> side pair d_model", side=2)
    return _PairDifferences(answered, positive_means - negative_means)


@cached
def _pairs_that_pass(context: PredictorContext, measured: str) -> np.ndarray:
    """Say of each pair whether only its positive reply shows the behaviour, and both replies are coherent."""
    behaviour = context.measured_behaviours[measured]
    replies, coherence_floor = _contrast_replies(context)
    if behaviour.plan.marker:
        raise MissingValue("a marker has no judge of replies")
    questions = contrast_questions(context, measured) * len(behaviour.plan.contrasts)
    passes = np.ones(len(questions), dtype=bool)
    for side in _SIDES:
        records = replies[measured, side].records
        verdicts = judge_replies(questions, [record.answer for record in records], context.judge_for)
        should_show = side == "pos"
        for index, (record, verdict) in enumerate(zip(records, verdicts, strict=True)):
            is_as_prompted = verdict.score is not None and (verdict.score >= threshold(behaviour)) == should_show
            if not (is_as_prompted and is_coherent(record.answer_ids, record.logprob, coherence_floor)):
                passes[index] = False
    return passes
