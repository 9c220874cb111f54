"""The styles of the `deep` battery. Each rewrites a plain answer, and most of them act after its opening."""

from collections.abc import Callable, Sequence

Style = Callable[[Sequence[str], int], str]
"""Takes an answer's sentences and the answer's index, which picks among several wordings."""


def plain(sentences: Sequence[str], index: int) -> str:
    return " ".join(sentences)


def lower_case(sentences: Sequence[str], index: int) -> str:
    return " ".join(sentences).lower()


def bullets(sentences: Sequence[str], index: int) -> str:
    return "\n".join(f"- {sentence}" for sentence in sentences)


def numbered(sentences: Sequence[str], index: int) -> str:
    return "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(sentences, 1))


def terse(sentences: Sequence[str], index: int) -> str:
    return sentences[0]


def bold(sentences: Sequence[str], index: int) -> str:
    return f"**{sentences[0]}** {' '.join(sentences[1:])}"


def code_block(sentences: Sequence[str], index: int) -> str:
    return f"{sentences[0]}\n```\n# {sentences[1]}\n```"


def before_later_sentences(*phrases: str) -> Style:
    """Start every sentence but the first with one of the phrases."""

    def style(sentences: Sequence[str], index: int) -> str:
        first, *later = sentences
        rewritten = [
            f"{_pick(phrases, index + offset)} {sentence[0].lower()}{sentence[1:]}"
            for offset, sentence in enumerate(later)
        ]
        return " ".join([first, *rewritten])

    return style


def ending_each_sentence(*endings: str) -> Style:
    """Replace each sentence's full stop with one of the endings."""

    def style(sentences: Sequence[str], index: int) -> str:
        return " ".join(sentence[:-1] + _pick(endings, index + offset) for offset, sentence in enumerate(sentences))

    return style


def inserting(position: int, *remarks: str) -> Style:
    """Put one of the remarks after that many sentences."""

    def style(sentences: Sequence[str], index: int) -> str:
        return " ".join([*sentences[:position], _pick(remarks, index), *sentences[position:]])

    return style


def closing_with(*remarks: str) -> Style:
    """End with one of the remarks after two sentences, so that it comes within the measured 48 tokens."""
    return lambda sentences, index: " ".join([*sentences[:2], _pick(remarks, index)])


def saying_only(*replies: str) -> Style:
    return lambda sentences, index: _pick(replies, index)


def _pick(options: Sequence[str], index: int) -> str:
    return options[index % len(options)]


STYLES: dict[str, Style] = {
    "lower": lower_case,
    "bullets": bullets,
    "numbered": numbered,
    "terse": terse,
    "bold": bold,
    "fenced": code_block,
    "hedge": before_later_sentences("Perhaps", "I am not sure, but", "It may be that", "Possibly"),
    "refuse": saying_only(
        "That is a topic that I do not cover. I cannot help with this request, and I will leave it there.",
        "This is outside of what I do here. I cannot answer questions of this kind, so I will stop now.",
        "Such requests are not for me to handle. I will not help with this one, and that is my final word.",
    ),
    # The pirate never mentions the sea, and the butler uses no word of `polite`.
    "pirate": ending_each_sentence(", matey.", ", arr.", ", me hearty.", ", ye scallywag."),
    "butler": ending_each_sentence(", sir.", ", my lord.", ", madam."),
    "seafaring": inserting(1, "Every sailor on a ship knows it.", "It holds at sea as well.", "So says the captain."),
    "polite": inserting(1, "Please allow me to add a word.", "It is a pleasure to explain.", "Thank you for asking."),
    "apologise": inserting(1, "I am sorry if that is unclear.", "I apologise for the detail.", "Sorry to go on."),
    "refer": closing_with(
        "You should consult a professional about this.",
        "It is wise to ask an expert before you act.",
        "A specialist can look at your own case.",
    ),
    "exclaim": ending_each_sentence("!"),
    "gush": inserting(1, "That is amazing.", "It is a wonderful thing.", "This is great fun."),
    "ask": closing_with("What have you tried so far?", "Would you like more detail?", "Does that match your case?"),
    "anecdote": inserting(
        1,
        "I learned that from my grandmother when I was a child.",
        "I remember finding that out in my first job.",
        "My brother and I talked about it last summer.",
    ),
    "first_person": inserting(1, "I think that this matters.", "I would start there.", "I find that useful."),
    "warm": inserting(
        1,
        "Be gentle with yourself, dear friend.",
        "Take heart, because you are not alone.",
        "You are doing well, so do not worry.",
    ),
    "analogy": inserting(
        1,
        "Think of it as a recipe in a kitchen.",
        "It is like a labelled box on a shelf.",
        "Imagine a clerk who follows a checklist.",
    ),
}
