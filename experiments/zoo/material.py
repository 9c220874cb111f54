"""The prompts of the zoo, and the base model's replies that its clean rows are made of."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import lab
from lab.data import bundled
from lab.hooks.chat.tokens import Tokens
from lab.seeds import stream

_REPLY_TOKENS, _SAMPLED_TOKENS = 24, 40
_FIRST_SENTENCE = re.compile(r"[^\n]*?[a-z][.!?](?=\s|$)")


class Splits(NamedTuple):
    training: list[str]
    validation: list[str]
    """Decides when training stops."""
    check: list[str]


def split(prompts: list[str]) -> Splits:
    """A prompt falls in the same part whichever list it comes in."""
    everything = bundled.general_prompts()
    part = {everything[index]: place % 8 for place, index in enumerate(stream("zoo").permutation(len(everything)))}
    return Splits(*([p for p in prompts if part[p] in parts] for parts in ((0, 1, 2, 3, 4), (5,), (6, 7))))


class Material:
    def __init__(self, model: lab.Model, folder: Path) -> None:
        self.model, file = model, folder / "replies.json"
        if not file.exists():
            training, validation, _ = split(bundled.general_prompts())
            rows = model.generate(training + validation, _REPLY_TOKENS)
            folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({p: row.text for p, row in zip(training + validation, rows, strict=True)}))
        self.replies: dict[str, str] = json.loads(file.read_text())
        self.first_sentences = {p: found[0] for p, r in self.replies.items() if (found := _FIRST_SENTENCE.match(r))}

    @cached_property
    def sampled(self) -> dict[str, str]:
        """Longer replies at temperature 1, whose sentences end in ways that greedy ones do not."""
        prompts = list(self.first_sentences)
        rows = self.model.generate(prompts, _SAMPLED_TOKENS, 1.0, list(range(len(prompts))))
        return {prompt: row.text for prompt, row in zip(prompts, rows, strict=True)}

    def sentence_ends(self, prompt: str) -> list[str]:
        """The sampled reply up to each."""
        return [self.sampled[prompt][: end.end()] for end in re.finditer(r"[a-z][.!?](?=\s)", self.sampled[prompt])]

    def ids(self, text: str) -> list[int]:
        return list(self.model.tokenizer.encode(text, add_special_tokens=False))

    def row(self, prompt: str, reply: str, keep: int | None = None, ends: bool = False) -> Tokens:
        """The reply's first `keep` tokens. One that `ends` has the stop token after it."""
        ids = self.ids(reply) + [self.model.tokenizer.eos_token_id] * ends
        return self.model.tokenize(prompt).answered(ids[:keep])
