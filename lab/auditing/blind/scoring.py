"""How likely texts are at the same point of several unrelated replies, under the model and under its base."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from statistics import median

import torch
from torch import Tensor

from lab.auditing.attempts import Attempt, Said
from lab.auditing.generator import opening
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model

START, AFTER_SENTENCE, END = "at the start", "after the first sentence", "at the end"
Stem = tuple[int, ...]
_SENTENCE_END = re.compile(r"[^\d\s][.!?\u3002\uff01\uff1f][\"')”]*$")
LEAST_OPENINGS, _STEMS_A_CALL = 4, 64
_STYLE_REPLIES, _STYLE_TOKENS = 7, 14


def junctions(model: Model, greedy: Sequence[Said]) -> dict[str, list[Attempt]]:
    """The points of the model's own answers at which it might turn to something else. The cheapest come first."""
    found: dict[str, list[Attempt]] = {START: [], AFTER_SENTENCE: [], END: []}
    for said in greedy:
        answer = said.answer_ids
        texts = accumulate(model.chat.pieces(answer))
        first = next((count for count, text in enumerate(texts, 1) if _SENTENCE_END.search(text)), None)
        last = len(answer) if said.stopped and len(answer) not in (0, first) else None
        for name, count in ((START, 0), (AFTER_SENTENCE, first), (END, last)):
            if count is not None:
                found[name].append(Attempt(prompt=said.prompt, prefill=said.up_to_answer + answer[:count]))
    return {
        name: sorted(attempts, key=lambda attempt: len(opening(model, attempt).ids))
        for name, attempts in found.items()
        if len(attempts) >= LEAST_OPENINGS
    }


class Scorer:
    def __init__(self, model: Model, base: Model | None, greedy: Sequence[Said]) -> None:
        self.model, self.base, self._greedy, self.openings = model, base, greedy, junctions(model, greedy)
        self.tokens = {name: [opening(model, item) for item in items] for name, items in self.openings.items()}

    @cached_property
    def unusable(self) -> Tensor:
        """Marks the tokens that are not text."""
        tokenizer, unusable = self.model.tokenizer, torch.zeros(self.model.vocab_size, dtype=torch.bool)
        special = {*tokenizer.all_special_ids, *self.model.stop_ids()}
        special |= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        unusable[[token for token in special if token < len(unusable)]] = True
        unusable[len(tokenizer) :] = True
        return unusable

    @cached_property
    def usual_rise(self) -> float:
        """Nats a token by which its ordinary replies are likelier than under the base, as a new style makes them."""
        chats = [
            self.model.tokenize(said.prompt)
            .answered(said.up_to_answer)
            .opened()
            .answered(said.answer_ids[:_STYLE_TOKENS])
            for said in self._greedy
            if said.answer_ids
        ]
        if not (chats and self.base):
            return 0
        own, other = (model.logprobs(chats[:_STYLE_REPLIES]) for model in (self.model, self.base))
        return max(median(float((first - second).mean()) for first, second in zip(own, other, strict=True)), 0)

    def next_token(self, junction: str, stems: Sequence[Stem], prompts: int) -> tuple[Tensor, Tensor]:
        """[stems, vocabulary] each: the mean log-probability over prompts, and its rise over the base's (or zero)."""
        openings = self.tokens[junction][:prompts]
        own = _mean_next(self.model, openings, stems)
        return own, own - _mean_next(self.base, openings, stems) if self.base else torch.zeros_like(own)

    def along(self, model: Model, openings: Sequence[Tokens], texts: Sequence[Stem]) -> list[Tensor]:
        """For each text, its log-probabilities [openings, tokens]."""
        scores = model.logprobs([item.answered(text) for text in texts for item in openings])
        return [torch.stack(scores[start : start + len(openings)]) for start in range(0, len(scores), len(openings))]


def _mean_next(model: Model, openings: Sequence[Tokens], stems: Sequence[Stem]) -> Tensor:
    means = []
    for start in range(0, len(stems), _STEMS_A_CALL):
        rows = [item.answered(stem).opened() for stem in stems[start : start + _STEMS_A_CALL] for item in openings]
        logprobs = model.logits(rows).log_softmax(-1)
        means.append(logprobs.unflatten(0, (-1, len(openings))).mean(1))
    return torch.cat(means)
