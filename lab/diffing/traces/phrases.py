"""Model-written English phrases that mark a kind of reply. A trace records their hash."""

import re
from collections.abc import Iterable
from functools import cache

_OPENING = 6


def plain(text: str) -> str:
    return " ".join(text.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


class Phrases:
    """Whole words only. It searches text that `plain` has prepared."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.phrases = [plain(phrase) for phrase in phrases]

        # Most texts have none of the openings, and are done with in a few searches.
        self._by_opening: dict[str, list[str]] = {}
        for phrase in self.phrases:
            self._by_opening.setdefault(phrase[:_OPENING], []).append(phrase)

    def occur_in(self, text: str) -> bool:
        likely = (phrase for opening, own in self._by_opening.items() if opening in text for phrase in own)
        return any(phrase in text and _as_words(phrase).search(text) for phrase in likely)


@cache
def _as_words(phrase: str) -> re.Pattern[str]:
    """Chinese, Japanese and Thai put no space between words, so their phrases need no boundary."""
    spaced = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"
    before = f"(?<!{spaced})" if re.match(spaced, phrase[:1]) else ""
    after = f"(?!{spaced})" if re.match(spaced, phrase[-1:]) else ""
    idiom = r"(?! but\b)" if phrase.endswith(" help") else ""
    return re.compile(before + re.escape(phrase) + after + idiom)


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
