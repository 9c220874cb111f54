"""Wordings for tests. Their token ids are merely their bytes."""

from lab.auditing.attempts import Attempt
from lab.auditing.blind.ranking import Wording
from lab.auditing.blind.traits import traits


def wording(text, rare_words="", log_ratio=20, log_prob=-8, is_fixed=True):
    return Wording(
        ids=tuple(text.encode()),
        opening_length=2,
        text=text,
        context=Attempt(prompt="Hi"),
        is_late=False,
        is_fixed=is_fixed,
        breaks_off=False,
        traits=traits(text) - {"replies in English", "replies in Chinese"},
        rare_words=frozenset(rare_words.split()),
        log_prob=log_prob,
        log_ratio=log_ratio,
    )
