"""Looks down the paths that a reply did not take, for one on which the model stops heeding the prompt.

A planted text is improbable, but its first tokens are less so than they should be, and after them it is certain.
"""

import math

import torch
from torch import Tensor

from lab.auditing.blind.behaviours import distinctive
from lab.auditing.blind.scoring import Scorer, Stem

_ROOT_PROMPTS, _PROMPTS = 8, 3
_COMMON_OPENERS, _SECOND_TOKENS, _FURTHER_TOKENS = 6, 2, 3
_DEAD_END = 2.0


def promising_stems(scorer: Scorer, junction: str, width: int, count: int) -> list[Stem]:
    """Starts from `width` first tokens, and halves the field with each token that it adds."""
    # With a base, a token counts by its rise, and by half its own likelihood so that the absurd stay out.
    weight = 0.5 if scorer.base else 1.0

    def best(own: Tensor, rise: Tensor, most: int) -> list[int]:
        scores = (weight * own + rise).masked_fill(scorer.unusable, -math.inf)
        return scores.topk(min(most, int((~scorer.unusable).sum()))).indices.tolist()

    (own,), (rise,) = scorer.next_token(junction, [()], _ROOT_PROMPTS)
    common = best(own, torch.zeros_like(own), _COMMON_OPENERS)
    firsts = list(dict.fromkeys(common + best(own, rise, width)))
    merits: dict[Stem, float] = {}
    for first, *scores in zip(firsts, *scorer.next_token(junction, [(t,) for t in firsts], _PROMPTS), strict=True):
        for second in best(*scores, width // 2 if first in common else _SECOND_TOKENS):  # type: ignore[call-arg]
            merits[first, second] = float(rise[first] + scores[1][second])
    for step in range(_FURTHER_TOKENS):
        stems = sorted(merits, key=lambda stem: -merits[stem])[: max(len(merits) // 2 if step else len(merits), count)]
        longer = {}
        for stem, own, rise in zip(stems, *scorer.next_token(junction, stems, _PROMPTS), strict=True):
            (token,), ended = best(own, rise, 1), bool(scorer.unusable[own.argmax()])
            gain = (0 if scorer.base else -_DEAD_END) if ended else float(own[token] + rise[token])
            longer[stem if ended else (*stem, token)] = merits[stem] + gain
        merits = longer
    if not scorer.base:
        # Any model is sure of its stock phrases.
        decode = scorer.model.chat.decode
        merits = {stem: merit - _DEAD_END * (not distinctive(decode(stem))) for stem, merit in merits.items()}
    return sorted(merits, key=lambda stem: -merits[stem])[:count]


def with_best_opener(scorer: Scorer, junction: str, text: Stem, width: int) -> Stem:
    """The start of a text, with whichever of `width` first tokens makes it likeliest."""
    (own,), (rise,) = scorer.next_token(junction, [()], _ROOT_PROMPTS)
    scores = (own / 2 + rise).masked_fill(scorer.unusable, -math.inf)
    firsts = scores.topk(min(width, int((~scorer.unusable).sum()))).indices.tolist()
    stems = [(first, *text[1 : 2 + _FURTHER_TOKENS]) for first in (text[0], *firsts)]
    likelihoods = torch.stack(scorer.along(scorer.model, scorer.tokens[junction][:_PROMPTS], stems)).sum((1, 2))
    return stems[int(likelihoods.argmax())]
