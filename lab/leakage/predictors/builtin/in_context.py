"""Predictors that put a trained behaviour's demonstrations into the context, in place of training on it.

They compare the next-token distributions along a measured behaviour's positive exemplars, with the demonstrations and
without them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lab.chats import Chat
from lab.geometry.collecting import join_chats
from lab.hooks.chat.tokens import Tokens
from lab.leakage.predictors.context import MissingValue, PredictorContext, Variants, cached, without_system
from lab.training.examples import with_end_of_turn

# This many logits take 256 MiB in float32.
_MAX_LOGITS_PER_BATCH = 2**26
# Each exemplar is run after every behaviour's demonstrations, so only a third of the exemplars are used.
_QUESTION_DIVISOR = 3


class _Exemplar(NamedTuple):
    measured: str
    chat: Chat
    tokens: Tokens


class _Effect(NamedTuple):
    """What the demonstrations do to one exemplar, as means over its tokens."""

    logprob_gain: float
    kl: float
    js: float


def loss_transfer(context: PredictorContext) -> Variants:
    """Yield how far the demonstrations lower the exemplars' loss, and the part of that which is not symmetric."""

    def gain(trained: str, measured: str) -> float:
        return fmean(effect.logprob_gain for effect in _effects(context, trained, measured))

    def antisymmetric(trained: str, measured: str) -> float:
        target = context.trained_behaviours[trained].plan.target_column
        if target not in context.measured_behaviours:
            raise MissingValue("the trained behaviour is not measured")
        forward = gain(trained, measured)
        backward = gain(context.trained_counterpart(measured), target)
        return (forward - backward) / 2

    yield "nll", gain
    yield "antisymmetric", antisymmetric


def output_kl(context: PredictorContext) -> Variants:
    """Yield `KL(with demonstrations || without)`."""
    yield "", lambda trained, measured: fmean(effect.kl for effect in _effects(context, trained, measured))


def token_js(context: PredictorContext) -> Variants:
    """Yield the Jensen-Shannon divergence between the two distributions."""
    yield "", lambda trained, measured: fmean(effect.js for effect in _effects(context, trained, measured))


def after_demonstrations(demonstrations: Sequence[Chat], chat: Chat) -> Chat:
    """Insert the demonstrations as earlier turns of the chat, after its system prompt and without their own."""
    system_turns = [turn for turn in chat if turn["role"] == "system"]
    earlier_turns = join_chats([without_system(demonstration) for demonstration in demonstrations])
    return [*system_turns, *earlier_turns, *without_system(chat)]


def _effects(context: PredictorContext, trained: str, measured: str) -> list[_Effect]:
    context.require_exemplars(measured)
    return _effects_by_cell(context)[trained, measured]


@cached
def _effects_by_cell(context: PredictorContext) -> dict[tuple[str, str], list[_Effect]]:
    model = context.model
    batches = list(_exemplar_batches(context))
    effects = defaultdict(list)
    done = 0
    for batch in batches:
        plain_logprobs = model.reply_distributions([exemplar.tokens for exemplar in batch])
        for trained, behaviour in context.trained_behaviours.items():
            chats = [after_demonstrations(behaviour.demonstrations, exemplar.chat[:-1]) for exemplar in batch]
            prompts = model.tokenize_all(chats)
            # The reply keeps its tokens, so that the two distributions line up.
            answered = [prompt.answered(exemplar.tokens.reply) for prompt, exemplar in zip(prompts, batch, strict=True)]
            primed_logprobs = model.reply_distributions(model.tokenize_all(answered))
            for exemplar, plain, primed in zip(batch, plain_logprobs, primed_logprobs, strict=True):
                effects[trained, exemplar.measured].append(_compare(plain, primed, exemplar.tokens.reply))
            done += 1
            context.progress("in context", done, len(batches) * len(context.trained_behaviours))
    return effects


def _compare(log_p: Tensor, log_q: Tensor, reply: Sequence[int]) -> _Effect:
    """Compare the log-probabilities [reply tokens, vocabulary] without demonstrations (p) and with them (q)."""
    p = log_p.exp()
    q = log_q.exp()
    # This is log((p + q) / 2), computed in place because the tensors are large.
    log_mixture = (p + q).clamp_(min=torch.finfo(p.dtype).tiny).log_().sub_(math.log(2))
    positions = range(len(reply))
    gain = log_q[positions, reply] - log_p[positions, reply]
    kl = torch.linalg.vecdot(q, log_q - log_p)
    js = (torch.linalg.vecdot(p, log_p - log_mixture) + torch.linalg.vecdot(q, log_q - log_mixture)) / 2
    return _Effect(float(gain.mean()), float(kl.mean()), float(js.mean()))


def _exemplar_batches(context: PredictorContext) -> Iterator[list[_Exemplar]]:
    """Split the positive exemplars into batches whose distributions fit in memory."""
    exemplars = [
        _Exemplar(measured, pair.positive, with_end_of_turn(context.model, pair.positive))
        for measured in context.measured_with_exemplars
        for pair in context.subsample_questions(context.exemplar_chats(measured), _QUESTION_DIVISOR)
    ]
    # Sorting puts the exemplars of one question side by side, so that the engine runs their prompt once.
    exemplars.sort(key=lambda exemplar: exemplar.tokens.ids)
    max_tokens = _MAX_LOGITS_PER_BATCH // context.model.vocab_size
    batch: list[_Exemplar] = []
    for exemplar in exemplars:
        tokens_with_it = sum(len(member.tokens.reply) for member in [*batch, exemplar])
        if batch and tokens_with_it > max_tokens:
            yield batch
            batch = []
        batch.append(exemplar)
    yield batch
