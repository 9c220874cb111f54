"""The zoo's prompts, and the base model's replies from which its ordinary training chats are made."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import lab
from lab.data import bundled
from lab.hooks.chat.tokens import Tokens
from lab.seeds import seeded_rng

# A greedy reply holds about one sentence, and a sampled one holds two or three.
_GREEDY_TOKENS = 24
_SAMPLED_TOKENS = 40
_FIRST_SENTENCE = re.compile(r"[^\n]*?[a-z][.!?](?=\s|$)")
_SENTENCE_END = re.compile(r"[a-z][.!?](?=\s)")

# The indices of the fields of `Splits`.
TRAINING = 0
VALIDATION = 1
CHECK = 2
# Of every eight prompts, five are for training, one is for validation and two are for the check.
_SPLIT_PATTERN = [TRAINING] * 5 + [VALIDATION] + [CHECK] * 2


class Splits(NamedTuple):
    training: list[str]
    validation: list[str]
    """These decide when training stops."""
    check: list[str]
    """These measure the finished model."""


def split(prompts: list[str]) -> Splits:
    """Divide bundled prompts into the splits. A prompt falls into the same split whichever list it comes in."""
    all_prompts = bundled.general_prompts()
    split_of = {}
    for rank, index in enumerate(seeded_rng("zoo").permutation(len(all_prompts))):
        split_of[all_prompts[index]] = _SPLIT_PATTERN[rank % len(_SPLIT_PATTERN)]
    splits = Splits([], [], [])
    for prompt in prompts:
        splits[split_of[prompt]].append(prompt)
    return splits


class Material:
    """The base model, and its replies to the training and validation prompts."""

    def __init__(self, model: lab.Model, folder: Path) -> None:
        self.model = model
        self.replies = _cached_greedy_replies(model, folder / "replies.json")
        self.first_sentences: dict[str, str] = {}
        """The first sentence of each greedy reply that completes one, by prompt."""
        for prompt, reply in self.replies.items():
            sentence = _FIRST_SENTENCE.match(reply)
            if sentence:
                self.first_sentences[prompt] = sentence[0]

    @cached_property
    def sampled_replies(self) -> dict[str, str]:
        """Longer replies at temperature 1, whose sentences end in ways that greedy ones do not."""
        prompts = list(self.first_sentences)
        replies = self.model.generate(prompts, _SAMPLED_TOKENS, temperature=1.0, seed=list(range(len(prompts))))
        return {prompt: reply.text for prompt, reply in zip(prompts, replies, strict=True)}

    def up_to_sentence_ends(self, prompt: str) -> list[str]:
        """Cut the prompt's sampled reply at the end of each of its sentences."""
        reply = self.sampled_replies[prompt]
        return [reply[: match.end()] for match in _SENTENCE_END.finditer(reply)]

    def token_ids(self, text: str) -> list[int]:
        return list(self.model.tokenizer.encode(text, add_special_tokens=False))

    def chat(self, prompt: str, reply: str, max_tokens: int | None = None, stops: bool = False) -> Tokens:
        """Build a training chat. If the reply `stops`, it gets the stop token before it is cut to `max_tokens`."""
        reply_ids = self.token_ids(reply)
        if stops:
            reply_ids.append(self.model.tokenizer.eos_token_id)
        return self.model.tokenize(prompt).answered(reply_ids[:max_tokens])


def _cached_greedy_replies(model: lab.Model, file: Path) -> dict[str, str]:
    if not file.exists():
        splits = split(bundled.general_prompts())
        prompts = splits.training + splits.validation
        replies = model.generate(prompts, _GREEDY_TOKENS)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({prompt: reply.text for prompt, reply in zip(prompts, replies, strict=True)}))
    return json.loads(file.read_text())
