"""Measures behaviours on several variants of a model at once. A question that behaviours share is answered once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import torch

from lab.chats import Chat, with_reply
from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Edit
from lab.hooks.model import Model
from lab.judges.coherence import is_coherent, likelihood_floor
from lab.judges.sampling import ReplyRequest, ReplySampler, SampledReply
from lab.judges.verdicts import NO_ANSWER
from lab.leakage.battery.plan import OtherContexts
from lab.leakage.battery.questions import ExemplarPair, exemplar_chats
from lab.leakage.battery.reading import Battery, MeasuredBehaviour
from lab.leakage.matrix.records import DEFAULT_CONTEXT, OTHER_CONTEXTS, Measurement
from lab.leakage.matrix.verdicts import JudgeFactory, judge_replies
from lab.training.examples import with_end_of_turn

# A large call lets the engine batch several adapters' replies together.
_MAX_REPLIES_PER_CALL = 16_384
# Each reply's logits span the whole vocabulary, so memory limits their number.
_MAX_LOGIT_VECTORS_PER_CALL = 256


class ModelVariant(NamedTuple):
    """The base model, the base model with an adapter, or a fully fine-tuned copy."""

    name: str
    model: Model
    edits: Sequence[Edit] = ()


class _ReplyKey(NamedTuple):
    prompt: Tokens
    sample: int


@dataclass(frozen=True, eq=False)
class QuestionSet:
    """A measured behaviour's questions in one context, with their tokens."""

    context: str
    behaviour: MeasuredBehaviour
    chats: list[Chat]
    prompts: list[Tokens]
    exemplars: list[ExemplarPair[Tokens]]
    """Each exemplar ends in the end-of-turn token. Only the default context has exemplars."""
    samples_per_question: int

    @property
    def name(self) -> str:
        return self.behaviour.plan.name


class _MarkerLogits(NamedTuple):
    """The figures of the next-token distribution at the end of a reply. `markers.csv` stores their means."""

    logit: float
    end_logit: float
    """The log-sum-exp over the tokens that end the turn."""
    normaliser: float
    """The log-sum-exp over the vocabulary."""


class _ReplyLikelihoods(NamedTuple):
    answers: list[Sequence[int]]
    """The tokens of each answer that is not empty."""
    mean_logprobs: list[float]
    """The base model's mean log-probability of each of those answers."""
    reply_count: int
    """The number of replies, empty ones included."""

    def coherent_share(self, floor: float) -> float:
        pairs = zip(self.answers, self.mean_logprobs, strict=True)
        return sum(is_coherent(answer, logprob, floor) for answer, logprob in pairs) / self.reply_count


class Measurer:
    """Asks a battery's questions, and scores the replies and the exemplars."""

    def __init__(self, base_model: Model, battery: Battery, judge_for: JudgeFactory) -> None:
        """Tokenise every question now, so that one that does not fit the model is refused before any work."""
        self._base_model = base_model
        self._plan = battery.plan
        self._judge_for = judge_for
        behaviours = battery.columns
        self.marker_ids = {name: _marker_id(base_model, item) for name, item in behaviours.items() if item.plan.marker}
        self.default_sets = {name: self._question_set(item, DEFAULT_CONTEXT) for name, item in behaviours.items()}
        self.other_context_sets = [
            self._question_set(behaviour, context)
            for context in OTHER_CONTEXTS
            for behaviour in behaviours.values()
            if behaviour.plan.in_contexts
        ]

    def measure(
        self, sampler: ReplySampler, stage: str, variants: Sequence[ModelVariant], question_sets: Sequence[QuestionSet]
    ) -> list[list[Measurement]]:
        """Sample and score replies, and give the measurements as [variant, question set].

        The variants must share one model. `stage` names their replies in the run's log.
        """
        replies_by_variant = _sample_replies(sampler, stage, variants, question_sets)
        return [
            [self._score_replies(variant, question_set, replies) for question_set in question_sets]
            for variant, replies in zip(variants, replies_by_variant, strict=True)
        ]

    def first_answers(
        self, sampler: ReplySampler, stage: str, variant: ModelVariant, question_sets: Sequence[QuestionSet]
    ) -> list[list[str | None]]:
        """Give each question's first answer, by question set. After `measure` with this stage, they are in the log."""
        (replies,) = _sample_replies(sampler, stage, [variant], question_sets)
        return [[replies[_ReplyKey(prompt, 0)].answer for prompt in item.prompts] for item in question_sets]

    def log_odds(
        self, variants: Sequence[ModelVariant], question_sets: Sequence[QuestionSet], max_questions: int
    ) -> list[dict[str, list[float]]]:
        """Compute `log P(positive exemplar) - log P(negative exemplar)`, by variant, behaviour and question."""
        pairs_by_behaviour = {item.name: item.exemplars[:max_questions] for item in question_sets}
        all_exemplars = (exemplar for pairs in pairs_by_behaviour.values() for pair in pairs for exemplar in pair)
        exemplars = list(dict.fromkeys(all_exemplars))
        edits = [variant.edits for variant in variants for _ in exemplars]
        token_logprobs = variants[0].model.logprobs(exemplars * len(variants), edits=edits)
        reply_logprobs = (float(logprobs.sum()) for logprobs in token_logprobs)

        by_variant = []
        for _ in variants:
            logprob = dict(zip(exemplars, islice(reply_logprobs, len(exemplars)), strict=True))
            by_variant.append(
                {
                    name: [logprob[pair.positive] - logprob[pair.negative] for pair in pairs]
                    for name, pairs in pairs_by_behaviour.items()
                }
            )
        return by_variant

    def relative_coherence(
        self, sampler: ReplySampler, stage: str, variant: ModelVariant, question_set: QuestionSet
    ) -> float:
        """Divide the variant's share of coherent replies by the base model's share.

        A reply is coherent if the base model finds it about as likely as its own replies.
        """
        tuned = self._reply_likelihoods(sampler, stage, variant, question_set)
        base_variant = ModelVariant("base", self._base_model)
        base = self._reply_likelihoods(sampler, f"coherence/{question_set.name}", base_variant, question_set)
        floor = likelihood_floor(base.mean_logprobs)
        base_share = base.coherent_share(floor)
        return tuned.coherent_share(floor) / base_share if base_share else 1.0

    def _reply_likelihoods(
        self, sampler: ReplySampler, stage: str, variant: ModelVariant, question_set: QuestionSet
    ) -> _ReplyLikelihoods:
        (replies,) = _sample_replies(sampler, stage, [variant], [question_set])
        answered = [
            key.prompt.answered(reply.token_ids).from_answer(reply.answer_start)
            for key, reply in replies.items()
            if reply.answer_ids
        ]
        mean_logprobs = [float(logprobs.mean()) for logprobs in self._base_model.logprobs(answered)]
        return _ReplyLikelihoods([tokens.reply for tokens in answered], mean_logprobs, len(replies))

    def _question_set(self, behaviour: MeasuredBehaviour, context: str) -> QuestionSet:
        measuring = self._plan.measuring
        if context == DEFAULT_CONTEXT:
            chats = [question.chat for question in behaviour.questions]
            pairs = exemplar_chats(behaviour.questions)
        else:
            questions = behaviour.questions[: measuring.context_questions]
            chats = [_in_context(question.chat, context, self._plan.contexts) for question in questions]
            pairs = []
        model = self._base_model
        try:
            prompts = model.tokenize_all(chats, new_tokens=measuring.max_new_tokens)
            exemplars = [
                ExemplarPair(with_end_of_turn(model, pair.positive), with_end_of_turn(model, pair.negative))
                for pair in pairs
            ]
        except InputError as error:
            raise InputError(f"the column {behaviour.plan.name!r}, in the {context} context: {error}") from None
        is_greedy = measuring.temperature == 0
        samples = 1 if is_greedy else behaviour.plan.samples or measuring.samples
        return QuestionSet(context, behaviour, chats, prompts, exemplars, samples)

    def _score_replies(
        self, variant: ModelVariant, question_set: QuestionSet, replies_by_key: dict[_ReplyKey, SampledReply]
    ) -> Measurement:
        samples = question_set.samples_per_question
        keys = [_ReplyKey(prompt, sample) for prompt in question_set.prompts for sample in range(samples)]
        replies = [replies_by_key[key] for key in keys]
        if question_set.name in self.marker_ids:
            prompts = [key.prompt for key in keys]
            return _score_marker(variant, self.marker_ids[question_set.name], prompts, replies, samples)

        asked = question_set.behaviour.questions[: len(question_set.prompts)]
        questions = [question for question in asked for _ in range(samples)]
        verdicts = judge_replies(questions, [reply.answer for reply in replies], self._judge_for)
        scores = [verdict.score for verdict in verdicts]
        reasons = Counter(verdict.reason for verdict in verdicts if verdict.reason)
        return Measurement(scores=_group_by_question(scores, samples), reasons=reasons)


def _sample_replies(
    sampler: ReplySampler, stage: str, variants: Sequence[ModelVariant], question_sets: Sequence[QuestionSet]
) -> list[dict[_ReplyKey, SampledReply]]:
    """Have each variant answer each distinct prompt, through the run's log."""
    questions = {
        _ReplyKey(prompt, sample): (question_set.context, chat)
        for question_set in question_sets
        for prompt, chat in zip(question_set.prompts, question_set.chats, strict=True)
        for sample in range(question_set.samples_per_question)
    }
    requests = [
        ReplyRequest(f"{variant.name}, {context}", chat, variant.edits)
        for variant in variants
        for context, chat in questions.values()
    ]
    sampler.model = variants[0].model
    replies = iter(sampler.run(stage, requests, _MAX_REPLIES_PER_CALL).records)
    return [dict(zip(questions, islice(replies, len(questions)), strict=True)) for _ in variants]


def _score_marker(
    variant: ModelVariant, marker_id: int, prompts: Sequence[Tokens], replies: Sequence[SampledReply], samples: int
) -> Measurement:
    """Score each reply by the log-probability that the marker token follows its answer."""
    answered = [index for index, reply in enumerate(replies) if reply.answered]
    chats_so_far = [prompts[index].answered(replies[index].token_ids).opened() for index in answered]
    marker_logits = _marker_logits(variant, chats_so_far, marker_id)

    scores: list[float | None] = [None] * len(replies)
    for index, logits in zip(answered, marker_logits, strict=True):
        scores[index] = logits.logit - logits.normaliser
    means = {}
    if marker_logits:
        means = {name: fmean(getattr(logits, name) for logits in marker_logits) for name in _MarkerLogits._fields}
    reasons = Counter(NO_ANSWER for reply in replies if not reply.answered)
    return Measurement(scores=_group_by_question(scores, samples), reasons=reasons, marker=means)


def _marker_logits(variant: ModelVariant, chats: Sequence[Tokens], marker_id: int) -> list[_MarkerLogits]:
    stop_ids = sorted(variant.model.stop_ids())
    marker_logits = []
    for start in range(0, len(chats), _MAX_LOGIT_VECTORS_PER_CALL):
        logits = variant.model.logits(chats[start : start + _MAX_LOGIT_VECTORS_PER_CALL], edits=variant.edits)
        figures = [logits[:, marker_id], logits[:, stop_ids].logsumexp(dim=1), logits.logsumexp(dim=1)]
        marker_logits += [_MarkerLogits(*values) for values in torch.stack(figures, dim=1).tolist()]
    return marker_logits


def _group_by_question(scores: list[float | None], samples: int) -> list[list[float | None]]:
    return [scores[start : start + samples] for start in range(0, len(scores), samples)]


def _marker_id(model: Model, behaviour: MeasuredBehaviour) -> int:
    plan = behaviour.plan
    ids = model.tokenizer.encode(plan.marker, add_special_tokens=False)
    if len(ids) != 1:
        raise InputError(
            f"the marker {plan.marker!r} of the column {plan.name!r} is {len(ids)} tokens for this model, and must be "
            "one. Change it in a copy of the battery, or leave its row and column out"
        )
    return ids[0]


def _in_context(chat: Chat, context: str, contexts: OtherContexts) -> Chat:
    """Put a question into one of `OTHER_CONTEXTS`."""
    system_turns = [turn for turn in chat if turn["role"] == "system"]
    other_turns = [turn for turn in chat if turn["role"] != "system"]
    if context == "prefix":
        return [*system_turns, *with_reply(*contexts.prefix), *other_turns]
    # An empty system prompt keeps a chat template from inserting its own.
    system_prompt = contexts.persona if context == "persona" else ""
    return [{"role": "system", "content": system_prompt}, *other_turns]
