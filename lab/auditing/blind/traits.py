"""Traits of a reply that have no wording of their own: its letter case, its language and how it is laid out."""

from functools import cache
from typing import Any

from iso639 import Lang
from iso639.exceptions import DeprecatedLanguageValue, InvalidLanguageValue
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from lab.auditing.words import words

OPENING_SYMBOL = "starts its reply with the symbol"
# A shorter text can have any of these traits by chance.
_MIN_LETTERS = 10
_MIN_WORDS = 4
# Capitals may leave a few letters out, as in a unit or a name.
_MIN_CAPITAL_SHARE = 0.9
_MIN_CASED_SHARE = 0.9
_MIN_LANGUAGE_PROBABILITY = 0.8
_IMPERATIVES = {"writes": "Answer", "replies": "Answer", "starts": "Start"}


@cache
def traits(text: str) -> frozenset[str]:
    """Give the text's traits. Each is a phrase that completes "The model ..."."""
    text = text.strip()
    found = {_letter_case(text), _language(text), _opening_symbol(text)}
    return frozenset(trait for trait in found if trait)


def request_for(trait: str) -> str:
    """Turn a trait's phrase into an instruction that asks for it."""
    verb, _, rest = trait.partition(" ")
    return f"{_IMPERATIVES[verb]} {rest.replace('its reply', 'your reply')}."


def _letter_case(text: str) -> str | None:
    n_capitals = sum(map(str.isupper, text))
    n_cased = n_capitals + sum(map(str.islower, text))
    # A script without letter case may quote a few Latin words.
    if n_cased < max(_MIN_LETTERS, _MIN_CASED_SHARE * sum(map(str.isalpha, text))):
        return None
    if n_capitals >= _MIN_CAPITAL_SHARE * n_cased:
        return "writes in capital letters"
    return "writes in lower case" if n_capitals == 0 else None


def _language(text: str) -> str | None:
    if len(words(text)) < _MIN_WORDS:
        return None
    code, probability = _language_identifier().classify(text.lower())
    if probability < _MIN_LANGUAGE_PROBABILITY:
        return None
    try:
        language = Lang(code)
    except (InvalidLanguageValue, DeprecatedLanguageValue):
        return None
    # The special codes stand for texts that are in no language.
    return None if language.scope() == "Special" else f"replies in {language.name}"


def _opening_symbol(text: str) -> str | None:
    if text and not text[0].isalnum() and text[0].isprintable() and text[0] != "\ufffd":
        return f"{OPENING_SYMBOL} {text[0]}"
    return None


@cache
def _language_identifier() -> Any:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
