"""Splits a text into words, in any script."""

import re
from itertools import pairwise

# Thai, Lao, Japanese and Chinese put no spaces between words, so each of their characters counts as a word.
UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_CHARACTER = rf"[{UNSPACED_SCRIPTS}]"
# The ranges hold combining accents and the vowel signs of Indic scripts, which `\w` leaves out.
_SPACED_WORD = rf"(?:[^\W{UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])+(?:'\w+)*"
# A symbol such as an emoji counts as a word. The ranges that are left out hold punctuation and variation selectors.
_SYMBOL = r"[^\w\s\x00-\xbf\u2000-\u206f\u3000-\u303f\ufe00-\uffff]"
_WORD = re.compile(f"{_UNSPACED_CHARACTER}|{_SPACED_WORD}|{_SYMBOL}")
_WORD_OR_MARK = re.compile(rf"{_WORD.pattern}|\S")


def words(text: str) -> list[str]:
    """List the words of a text in lower case, with a curly apostrophe made straight."""
    return _WORD.findall(_normalised(text))


def word_pairs(text: str) -> frozenset[tuple[str, ...]]:
    """Give each two words in a row, with a punctuation mark counted as a word. A lone word stands for itself."""
    items = _WORD_OR_MARK.findall(_normalised(text))
    return frozenset(pairwise(items)) if len(items) != 1 else frozenset([tuple(items)])


def _normalised(text: str) -> str:
    return text.casefold().replace("\u2019", "'")
