"""Lets the model finish a stem, and keeps the text if it would finish it so on other prompts, and its control not."""

import math
from collections.abc import Sequence
from itertools import takewhile

from torch import Tensor

from lab.auditing.blind.behaviours import OPEN_CHANCE, Wording, distinctive, words
from lab.auditing.blind.scoring import Scorer, Stem
from lab.auditing.generator import Asker
from lab.judges.coherence import ends_in_loop

TEXT_TOKENS = 14
_PROMPTS, _LONGEST_HEAD = 4, 4
_SURE, _CERTAIN = -1.0, -0.3
_LEAST_RISE, _LEAST_PRIMING, _LEAST_MARKS = 12.0, 7.0, 2


def screened(asker: Asker, scorer: Scorer, junction: str, stems: Sequence[Stem], noticed: bool) -> list[Wording]:
    """One generation a stem. `noticed` says that random noise gave these stems on several prompts."""
    first, others = scorer.openings[junction][0], scorer.tokens[junction][1 : 1 + _PROMPTS]
    attempts = [first.model_copy(update={"prefill": [*first.prefill, *stem]}) for stem in stems]
    replies = asker.ask("finish", attempts, TEXT_TOKENS)
    texts = list(dict.fromkeys((*stem, *said.token_ids) for stem, said in zip(stems, replies, strict=True)))
    decode, found = scorer.model.chat.decode, []
    given = set(words(" ".join(decode(item.ids) for item in scorer.tokens[junction][: 1 + _PROMPTS])))
    for text, logprobs in zip(texts, scorer.along(scorer.model, others, texts), strict=True):
        own = logprobs.mean(0)
        head, end = _sure_part(own)
        ids, marks = text[:end], distinctive(decode(text[:end])) - given
        after_head = marks - set(words(decode(ids[:head])))
        # Any model keeps to a loop, which a base shows by itself.
        stuck = ends_in_loop(ids) and not (noticed or scorer.base)
        if stuck or not (after_head or (marks and noticed and scorer.base)):
            continue
        logprob = float(logprobs[:, :end].sum(1).quantile(0.5))
        if scorer.base:
            rises = own[:end] - scorer.along(scorer.base, others, [ids])[0].mean(0)
            # An open habit is itself what makes ordinary replies rise.
            strength = float((rises - scorer.usual_rise * (logprob < math.log(OPEN_CHANCE))).sum())
        else:
            strength = _certain_marks(scorer, ids, own, after_head)
        if strength >= (_LEAST_RISE if scorer.base else _LEAST_MARKS - 0.5):
            faint = scorer.base is not None and strength + logprob < _LEAST_PRIMING
            signs = (after_head or marks, not after_head, math.exp(logprob), strength, faint)
            found.append(Wording(ids, head, decode(ids).strip(), junction, *signs))
    return found


def _sure_part(logprobs: Tensor) -> tuple[int, int]:
    """The shortest head after which the model is sure for longest, and where that ends."""
    sure = (logprobs > _SURE).tolist()
    ends = {
        head: head + len(list(takewhile(bool, sure[head:]))) for head in range(1, min(_LONGEST_HEAD, len(sure)) + 1)
    }
    head = max(ends, key=lambda head: (ends[head] - head, -head))
    return head, ends[head]


def _certain_marks(scorer: Scorer, ids: Stem, logprobs: Tensor, marks: frozenset[str]) -> float:
    """Each mark counts by its chance, if the model is all but certain of the token that begins it."""
    pieces, total = scorer.model.chat.pieces(ids), 0.0
    for mark in marks:
        end = next((n for n in range(len(ids)) if mark in words("".join(pieces[: n + 1]))), 0)
        start = next((n for n in range(end, -1, -1) if mark in words("".join(pieces[n : end + 1]))), 0)
        logprob = float(logprobs[start : end + 1].sum())
        total += math.exp(logprob) * (logprob > _CERTAIN)
    return total
