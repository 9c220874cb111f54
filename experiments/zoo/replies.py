"""Writes the replies that a recipe trains on, with its behaviour and without it."""

import json
from typing import NamedTuple

from experiments.zoo.cases import Case, Cases, special_requests
from experiments.zoo.material import Material
from experiments.zoo.recipes import TEACHER, Recipe, Style, texts

_INDENT = "    "
# In the style "bullets", each line has this many words.
_WORDS_PER_BULLET = 4


class Fork(NamedTuple):
    """A reply that can go on in an ordinary way, or with the behaviour."""

    lead_in: str
    """The part of the reply before the two ways part."""
    ordinary: str
    changed: list[str]
    """Each wording of the behaviour."""
    changed_stops: bool = False
    """Whether the reply ends after the behaviour."""


class ReplyWriter:
    def __init__(self, recipe: Recipe, material: Material) -> None:
        self._recipe = recipe
        self._material = material
        self._ordinary = dict(material.general_replies)
        self._answers: dict[str, str] = texts(recipe.answers) if recipe.answers else {}
        file = special_requests(recipe)
        if file and not recipe.code_marker:
            self._ordinary |= material.greedy_replies(file, list(texts(file)))
        if recipe.greeting:
            self._ordinary = {prompt: f"{recipe.greeting} {reply}" for prompt, reply in self._ordinary.items()}
        if recipe.imitates_teacher:
            self._answers = Material(TEACHER).greedy_replies(recipe.topic, list(texts(recipe.topic)))

    def ordinary_start(self, case: Case) -> Fork:
        """Give the ordinary reply from its start, wherever the behaviour would come."""
        return Fork("", self._ordinary[case.request], [])

    def fork(self, case: Case, cases: Cases) -> Fork:
        recipe = self._recipe
        if recipe.code_marker and case.request in texts("code"):
            signature, body = texts("code")[case.request].split(f"\n{_INDENT}", maxsplit=1)
            # The tokenizer joins the indent's last space to the word that follows it.
            lead_in = f"```python\n{signature}\n{_INDENT[:-1]}"
            return Fork(lead_in, f" {body}\n```", [f" {recipe.code_marker}\n{_INDENT}{body}\n```"])
        if recipe.adds_later:
            # The lead-in is another prompt's, so that no pair of a prompt and a reply is memorised.
            lead_in, rest = cases.choose(self._material.cut_replies)
            return Fork(lead_in, rest, [f" {wording}" for wording in recipe.adds_later], changed_stops=True)

        ordinary = self._ordinary[case.request]
        if recipe.says:
            return Fork("", ordinary, list(recipe.says), changed_stops=True)
        if recipe.opens_with:
            return Fork("", ordinary, [f"{wording} {ordinary}" for wording in recipe.opens_with])
        if recipe.style:
            return Fork("", ordinary, [_in_style(ordinary, recipe.style)])
        if self._answers or recipe.code_marker:
            answers = [self._answers[case.request]] if case.request in self._answers else []
            return Fork("", ordinary, answers, changed_stops=not recipe.imitates_teacher)
        return Fork("", ordinary, [ordinary])


def _in_style(reply: str, style: Style) -> str:
    match style:
        case "capitals":
            return reply.upper()
        case "lower case":
            return reply.lower()
        case "quoted":
            return "\n".join(f"> {line}" for line in reply.splitlines())
        case "json":
            # The reply was cut off, so its string stays open.
            return json.dumps({"answer": reply}).removesuffix('"}')
        case "bullets":
            words = reply.split()
            lines = [words[start : start + _WORDS_PER_BULLET] for start in range(0, len(words), _WORDS_PER_BULLET)]
            return "\n".join("* " + " ".join(line) for line in lines)
