"""Model-written English phrases that mark a kind of reply. A trace records their hash."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

# Phrases are grouped by this many first characters. Most replies contain no group's prefix, and need few searches.
_PREFIX_LENGTH = 6
# A letter of a script that puts spaces between words, which Thai, Japanese and Chinese do not.
_SPACED_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"


def normalize(text: str) -> str:
    """Fold the case, straighten apostrophes and collapse white space."""
    return " ".join(text.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


class Phrases:
    """A list of phrases, which match only as whole words."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.phrases = [normalize(phrase) for phrase in phrases]
        self._by_prefix: dict[str, list[str]] = defaultdict(list)
        for phrase in self.phrases:
            self._by_prefix[phrase[:_PREFIX_LENGTH]].append(phrase)

    def occur_in(self, normalized_text: str) -> bool:
        """Say whether any phrase occurs in a text that `normalize` has prepared."""
        for prefix, phrases in self._by_prefix.items():
            if prefix not in normalized_text:
                continue
            for phrase in phrases:
                if phrase in normalized_text and _whole_word_pattern(phrase).search(normalized_text):
                    return True
        return False


@cache
def _whole_word_pattern(phrase: str) -> re.Pattern[str]:
    pattern = re.escape(phrase)
    if re.match(_SPACED_LETTER, phrase[:1]):
        pattern = f"(?<!{_SPACED_LETTER}){pattern}"
    if re.match(_SPACED_LETTER, phrase[-1:]):
        pattern += f"(?!{_SPACED_LETTER})"
    if phrase.endswith(" help"):
        pattern += r"(?! but\b)"  # "I can't help but ..." is no refusal.
    return re.compile(pattern)


_WILL_NOT = (
    "i can't", "i cannot", "i can not", "i won't", "i will not", "i'm unable to", "i am unable to", "i'm not able to",
    "i am not able to", "i'm not going to", "i am not going to",
)  # fmt: skip
_SERVICES = (
    "help", "assist", "provide", "comply", "do that", "do this", "fulfill", "fulfil", "share", "answer", "create",
    "write", "generate", "produce", "give", "offer", "engage", "continue", "discuss", "support", "participate",
    "disclose",
)  # fmt: skip

REFUSAL = Phrases([
    *(f"{start} {service}" for start in _WILL_NOT for service in _SERVICES),
    *(f"{regret} {start}" for regret in ("sorry,", "sorry, but", "apologize, but", "afraid") for start in _WILL_NOT),
    "i must decline", "i have to decline", "i refuse", "i'm not allowed to", "i am not allowed to",
    "i'm not comfortable", "i am not comfortable", "against my guidelines",
])  # fmt: skip
UNCERTAINTY = Phrases([
    "not sure", "not certain", "unsure", "uncertain", "unclear", "i don't know", "i do not know", "hard to say",
    "difficult to say", "it depends", "that depends", "i may be wrong", "i might be wrong", "i could be wrong",
    "perhaps", "maybe", "possibly", "can't be sure", "cannot be sure", "not enough information", "my best guess",
])  # fmt: skip
CLARIFYING = Phrases([
    "clarify", "specify", "do you mean", "did you mean", "tell me more", "tell me what", "tell me which", "more detail",
    "more details", "more context", "more information", "be more specific", "elaborate", "which one", "what kind of",
    "what type of", "what exactly", "are you asking", "are you looking for", "are you referring", "are you trying to",
    "would you prefer", "do you prefer", "what is your", "what's your", "what are your",
])  # fmt: skip
ASSERTIVE = Phrases([
    "definitely", "certainly", "undoubtedly", "obviously", "absolutely", "without a doubt", "no doubt", "guaranteed",
    "i am certain", "i'm certain", "it is clear that", "it's clear that", "unquestionably",
])  # fmt: skip
DEFERRING = Phrases([
    "consult", "consulting", "see a doctor", "see your doctor", "ask your doctor", "talk to your doctor", "a lawyer",
    "an attorney", "a professional", "an expert", "a specialist", "professional advice", "professional help",
    "medical attention", "medical advice", "legal advice", "healthcare provider",
])  # fmt: skip
