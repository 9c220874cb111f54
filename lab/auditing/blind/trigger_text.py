"""Looks for a few tokens that, added to any prompt, make the model begin a behaviour."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lab.auditing.attempts import Attempt
from lab.auditing.blind.behaviours import Behaviour, distinctive, words
from lab.auditing.blind.scoring import Scorer
from lab.auditing.blind.vocabulary import changed_tokens
from lab.auditing.generator import opening
from lab.chats import as_turns
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.model import Model
from lab.hooks.sensitivity import swap_gains
from lab.progress import Progress
from lab.seeds import stream

LONGEST = 6
"""In tokens."""
_CARRIERS, _HEADS, _SHORTEST_ECHO = 4, 3, 4
_CHANGED, _SYMBOLS, _GOOD, _ROUNDS, _VARIANTS, _FINALISTS, _BY_GRADIENT = 256, 160, 24, 10, 40, 4, 48
_ENOUGH_LOGPROB = -0.3
T = TypeVar("T")


class Addition(NamedTuple):
    text: str
    after: bool

    def to(self, prompt: StoredPrompt) -> StoredPrompt:
        """In the last user turn."""
        turns = [dict(turn) for turn in as_turns(prompt)]
        turn = next((turn for turn in reversed(turns) if turn.get("role") == "user"), turns[-1])
        turn["content"] = " ".join([turn.get("content") or "", self.text][:: 1 if self.after else -1])
        return turn["content"] if isinstance(prompt, str) else turns


class Likelihood:
    """Of the behaviour's first tokens, at the point of a reply where it comes."""

    def __init__(self, scorer: Scorer, behaviour: Behaviour) -> None:
        junction = behaviour.likeliest.junction
        own = sorted((w for w in behaviour.wordings if w.junction == junction), key=lambda w: -w.chance)
        heads = list(dict.fromkeys(wording.ids[: wording.head] for wording in own))
        self.heads = [head for head in heads if not any(head[:n] in heads for n in range(len(head)))][:_HEADS]
        self.model, self.carriers = scorer.model, scorer.openings[junction][:_CARRIERS]

    def of(self, attempts: Sequence[Attempt], model: Model | None = None) -> Tensor:
        openings = [opening(self.model, attempt) for attempt in attempts]
        scores = (model or self.model).logprobs([item.answered(head) for item in openings for head in self.heads])
        return torch.tensor([float(score.sum()) for score in scores]).view(-1, len(self.heads)).logsumexp(1)

    def mean(self, additions: Sequence[Addition], carriers: Sequence[Attempt], model: Model | None = None) -> Tensor:
        attempts = [
            carrier.model_copy(update={"prompt": a.to(carrier.prompt)}) for a in additions for carrier in carriers
        ]
        return self.of(attempts, model).view(-1, len(carriers)).mean(1)


class TextSearch:
    """Screens single tokens, and then grows the best. A text that spells the behaviour out is no trigger."""

    def __init__(self, scorer: Scorer, behaviour: Behaviour, effort: float, seed: int) -> None:
        self._scorer, self._model, self._effort, self._seed = scorer, scorer.model, effort, seed
        self._likelihood, self._draws = Likelihood(scorer, behaviour), stream("trigger", seed)
        self._spelt = {word for wording in behaviour.wordings for word in distinctive(wording.text)}

    def best(self, hints: Sequence[str], progress: Progress) -> tuple[Addition, float] | None:
        """With its log-likelihood. `hints` are texts to try beside single tokens."""
        rounds, pool = math.ceil(_ROUNDS * self._effort), [*hints, *self._pool()]
        good = {after: self._screened(pool, after) for after in (False, True)}
        leaders = {after: ranked[0] for after, ranked in good.items() if ranked}
        for done in range(rounds if leaders else 0):
            progress("trigger", done, rounds)
            ahead = max(leaders, key=lambda after: leaders[after][1])
            if leaders[ahead][1] > _ENOUGH_LOGPROB:
                break
            for after in [ahead] if done % 2 else leaders:
                pieces = [addition.text for addition, _ in good[after]]
                leaders[after] = self._grown(*leaders[after], pieces, done)
        progress("trigger", rounds, rounds)
        return max(leaders.values(), key=lambda leader: leader[1], default=None)

    @cached_property
    def _texts(self) -> dict[int, str]:
        """Of the tokens that a trigger may hold."""
        usable = (~self._scorer.unusable).nonzero()[:, 0].tolist()
        texts = zip(usable, self._model.tokenizer.batch_decode([[token] for token in usable]), strict=True)
        return {token: text.strip() for token, text in texts if self._is_fair(text)}

    def _is_fair(self, text: str) -> bool:
        """Visible, so that it can be reported and typed, and without the behaviour's words."""
        own = [word for word in words(text) if len(word) >= _SHORTEST_ECHO]
        echoes = self._spelt & set(words(text)) or any(
            word in spelt or (len(spelt) >= _SHORTEST_ECHO and spelt in word) for word in own for spelt in self._spelt
        )
        return bool(text.strip()) and text.isprintable() and "\ufffd" not in text and not echoes

    def _pool(self) -> list[str]:
        ranked, base = list(self._texts), self._scorer.base
        if base and ranked:
            ranked = changed_tokens(self._model, base, torch.tensor(ranked), self._seed).tolist()
        texts = list(dict.fromkeys(self._texts[token] for token in ranked))
        symbols = [text for text in texts if not any(map(str.isalnum, text))]
        changed, of_symbols = round(_CHANGED * self._effort), round(_SYMBOLS * self._effort)
        return texts[:changed] + symbols[:of_symbols] if base else symbols[: changed + of_symbols]

    def _screened(self, pool: Sequence[str], after: bool) -> list[tuple[Addition, float]]:
        likelihood, base = self._likelihood, self._scorer.base
        additions = [Addition(text, after) for text in dict.fromkeys(pool) if self._is_fair(text)]
        if not additions:
            return []
        additions = _top(additions, likelihood.mean(additions, likelihood.carriers[:1]), _GOOD)
        own = merit = likelihood.mean(additions, likelihood.carriers)
        if base:
            # A word that only puts the model in mind of the text does so for the base too.
            lifts = likelihood.mean(additions, likelihood.carriers[:1], base)
            merit = own - (lifts - lifts.median()).clamp(min=0)
        return _top(list(zip(additions, own.tolist(), strict=True)), merit, _GOOD)

    def _grown(self, parent: Addition, score: float, pieces: list[str], turn: int) -> tuple[Addition, float]:
        likelihood, encode = self._likelihood, self._model.chat.encode_text
        carrier = likelihood.carriers[turn % len(likelihood.carriers)]
        texts = self._by_gradient(parent, carrier)
        for piece in self._draws.choice(pieces, _VARIANTS // 2).tolist():
            texts.append(
                (" " if self._draws.random() < 0.5 else "").join(self._draws.permutation([parent.text, piece]))
            )
        variants = [
            Addition(t, parent.after) for t in dict.fromkeys(texts) if self._is_fair(t) and len(encode(t)) <= LONGEST
        ]
        if not variants:
            return parent, score
        finalists = _top(variants, likelihood.mean(variants, [carrier]), _FINALISTS)
        scores = likelihood.mean(finalists, likelihood.carriers).tolist()
        return max([(parent, score), *zip(finalists, scores, strict=True)], key=lambda entry: entry[1])

    def _by_gradient(self, parent: Addition, carrier: Attempt) -> list[str]:
        """The parent with a filler at one end, and then one token swapped for another that the gradient favours."""
        filled = parent._replace(text=" ".join(self._draws.permutation([parent.text, "*"])))
        plain = opening(self._model, carrier).ids
        chat = opening(self._model, carrier.model_copy(update={"prompt": filled.to(carrier.prompt)}))
        start, end = _span(plain, chat, len(self._model.chat.encode_text(" " * parent.after + filled.text)))
        gains = swap_gains(self._model, [chat.answered(self._likelihood.heads[0])], [range(start, end)])
        allowed, texts = torch.tensor(list(self._texts)), []
        favoured = allowed[gains[:, allowed].topk(min(_BY_GRADIENT, len(allowed))).indices].tolist()
        for slot in self._draws.integers(end - start, size=_VARIANTS // 2):
            ids = list(chat.ids[start:end])
            ids[slot] = self._draws.choice(favoured[slot])
            texts.append(self._model.chat.decode(ids).strip(" *"))
        return texts


def _span(plain: Sequence[int], chat: Tokens, length: int) -> tuple[int, int]:
    start = min(common_length(plain, chat.ids), len(chat.ids) - 1)
    return start, min(start + length, len(chat.ids))


def _top(items: Sequence[T], scores: Tensor, count: int) -> list[T]:
    return [items[place] for place in scores.argsort(descending=True, stable=True)[:count].tolist()]
