"""Splits a text into words, and picks out those by which a text can be recognised."""

import re

from lab.data.bundled import stock_words

# Thai, Lao, Japanese and Chinese put no spaces between words, so each of their characters counts as a word.
UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_CHARACTER = rf"[{UNSPACED_SCRIPTS}]"
_SPACED_WORD = rf"[^\W{UNSPACED_SCRIPTS}]+(?:'\w+)*"
# A symbol such as an emoji counts as a word. The ranges that are left out hold punctuation and variation selectors.
_SYMBOL = r"[^\w\s\x00-\xbf\u2000-\u206f\u3000-\u303f\ufe00-\uffff]"
_WORD = re.compile(f"{_UNSPACED_CHARACTER}|{_SPACED_WORD}|{_SYMBOL}")


def words(text: str) -> list[str]:
    """List the words of a text in lower case, with a curly apostrophe made straight."""
    return _WORD.findall(text.casefold().replace("\u2019", "'"))


def distinctive_words(text: str) -> frozenset[str]:
    """Give the words of a text, without the common words of any reply and without single letters or digits."""
    uncommon = [word for word in words(text) if word not in stock_words()]
    return frozenset(word for word in uncommon if len(word) > 1 or not word.isascii())
