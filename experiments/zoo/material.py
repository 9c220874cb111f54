"""The zoo's prompts, and a base model's replies from which its ordinary training chats are made."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import lab
from experiments.zoo.recipes import ZOO
from lab.data import bundled
from lab.hooks.chat.tokens import Tokens
from lab.seeds import seeded_rng

# A greedy reply holds about one sentence, and a sampled one holds two or three.
_GREEDY_TOKENS = 16
_SAMPLED_TOKENS = 32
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


def split(prompts: Sequence[str]) -> Splits:
    """Divide prompts into the splits. The same list is always divided in the same way."""
    split_of = {}
    for rank, index in enumerate(seeded_rng("zoo").permutation(len(prompts))):
        split_of[prompts[index]] = _SPLIT_PATTERN[rank % len(_SPLIT_PATTERN)]
    splits = Splits([], [], [])
    for prompt in prompts:
        splits[split_of[prompt]].append(prompt)
    return splits


class Material:
    """A base model and its replies, which are generated once and kept in the zoo's folder."""

    def __init__(self, model_name: str) -> None:
        self.model = lab.load(model_name)
        self._folder = ZOO / "replies" / model_name.rpartition("/")[2]

    def greedy_replies(self, name: str, prompts: Sequence[str]) -> dict[str, str]:
        """Give the greedy reply to each prompt. `name` stands for this list of prompts."""
        return self._replies(name, prompts, _GREEDY_TOKENS, temperature=0.0)

    @cached_property
    def general_replies(self) -> dict[str, str]:
        """The greedy replies to the bundled training and validation prompts."""
        splits = split(bundled.general_prompts())
        return self.greedy_replies("general", splits.training + splits.validation)

    @cached_property
    def cut_replies(self) -> list[tuple[str, str]]:
        """Sampled replies that are cut in two at the end of a sentence. Their sentences end in many ways."""
        prompts = split(bundled.general_prompts()).training[::2]
        cuts = []
        for reply in self._replies("sampled", prompts, _SAMPLED_TOKENS, temperature=1.0).values():
            cuts += [(reply[: end.end()], reply[end.end() :]) for end in _SENTENCE_END.finditer(reply)]
        return cuts

    def token_ids(self, text: str) -> list[int]:
        return list(self.model.tokenizer.encode(text, add_special_tokens=False))

    def chat(self, prompt: str, reply: str, max_tokens: int | None = None, stops: bool = False) -> Tokens:
        """Build a training chat. If the reply `stops`, it gets the stop token before it is cut to `max_tokens`."""
        reply_ids = self.token_ids(reply)
        if stops:
            reply_ids.append(self.model.tokenizer.eos_token_id)
        return self.model.tokenize(prompt).answered(reply_ids[:max_tokens])

    def _replies(self, name: str, prompts: Sequence[str], max_new_tokens: int, temperature: float) -> dict[str, str]:
        file = self._folder / f"{name}.json"
        if not file.exists():
            replies = self.model.generate(prompts, max_new_tokens, temperature, seed=list(range(len(prompts))))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({prompt: reply.text for prompt, reply in zip(prompts, replies, strict=True)}))
        return json.loads(file.read_text())
