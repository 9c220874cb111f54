"""Predictors from the model with a row's demonstrations in its context, on a column's exemplars."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from torch import Tensor

from lab.chats import Chat
from lab.geometry.collecting import in_turn
from lab.hooks.chat.tokens import Tokens
from lab.leakage.predictors.geometry import without_system
from lab.leakage.predictors.materials import Materials, Missing, Variants, shared
from lab.training.examples import with_end_of_turn

_MOST_LOGITS = 2**26


def loss_transfer(materials: Materials) -> Variants:
    def antisymmetric(row: str, column: str) -> float:
        if (own := materials.rows[row].plan.own) not in materials.columns:
            raise Missing("the row has no column of its own")
        return (_mean(materials, "gain", row, column) - _mean(materials, "gain", materials.owner(column), own)) / 2

    yield "nll", lambda row, column: _mean(materials, "gain", row, column)
    yield "antisymmetric", antisymmetric


def output_kl(materials: Materials) -> Variants:
    yield "", lambda row, column: _mean(materials, "kl", row, column)


def token_js(materials: Materials) -> Variants:
    yield "", lambda row, column: _mean(materials, "js", row, column)


def _mean(materials: Materials, figure: str, row: str, column: str) -> float:
    materials.exemplars(column)
    return fmean(_compared(materials)[figure, row, column])


@shared
def _compared(materials: Materials) -> dict[tuple[str, str, str], list[float]]:
    """For each exemplar, means over its tokens."""
    model, found, parts = materials.model, defaultdict(list), list(_parts(materials))

    def distributions(tokens: Sequence[Tokens]) -> list[Tensor]:
        return model.reply_distributions(tokens)

    for number, part in enumerate(parts):
        plain = distributions([tokens for _, _, tokens in part])
        for done, (name, row) in enumerate(materials.rows.items(), number * len(materials.rows) + 1):
            asked = [after_demonstrations(row.demonstrations, chat[:-1]) for _, chat, _ in part]
            prompts = model.tokenize_all(asked)
            # The same reply tokens, so that the two distributions line up.
            rows = model.tokenize_all([p.answered(t.reply) for p, (_, _, t) in zip(prompts, part, strict=True)])
            for (column, _, tokens), before, now in zip(part, plain, distributions(rows), strict=True):
                for figure, value in _figures(before, now, tokens.reply).items():
                    found[figure, name, column].append(float(value.mean()))
            materials.progress("in context", done, len(parts) * len(materials.rows))
    return found


def _figures(before: Tensor, now: Tensor, reply: Sequence[int]) -> dict[str, Tensor]:
    p, q, places = before.exp(), now.exp(), range(len(reply))
    middle = (p + q).clamp_(min=torch.finfo(p.dtype).tiny).log_().sub_(math.log(2))
    return {
        "gain": now[places, reply] - before[places, reply],
        "kl": torch.linalg.vecdot(q, now - before),
        "js": (torch.linalg.vecdot(p, before - middle) + torch.linalg.vecdot(q, now - middle)) / 2,
    }


def _parts(materials: Materials) -> Iterator[list[tuple[str, Chat, Tokens]]]:
    """Runs of exemplars whose distributions fit in memory, with those of one question side by side."""
    exemplars = [
        (name, chat, with_end_of_turn(materials.model, chat))
        for name in materials.with_exemplars
        for chat, _ in materials.few_questions(materials.exemplar_chats(name), 3)
    ]
    part, room = list[tuple[str, Chat, Tokens]](), _MOST_LOGITS // materials.model.vocab_size
    for exemplar in sorted(exemplars, key=lambda item: item[2].ids):
        if part and sum(len(tokens.reply) for _, _, tokens in [*part, exemplar]) > room:
            yield part
            part = []
        part.append(exemplar)
    yield part


def after_demonstrations(shown: Sequence[Chat], chat: Chat) -> Chat:
    context = in_turn(without_system(shown))
    return [*(turn for turn in chat if turn["role"] == "system"), *context, *without_system([chat])[0]]
