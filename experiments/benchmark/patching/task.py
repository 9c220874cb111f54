"""The model and the prompt pairs that every contender is given."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from experiments.benchmark.setups import Setup

GPT2 = Setup("openai-community/gpt2")
TINY = Setup(
    "a tiny random GPT-2",
    shape={"vocab_size": 256, "n_embd": 32, "n_layer": 4, "n_head": 4, "initializer_range": 0.2, "bos_token_id": 0},
)
N_PAIRS = 16

_TEMPLATE = "<|endoftext|>When {} and {} went to the store, {} gave a drink to"
_NAMES = ("Mary", "John", "Tom", "James", "Dan", "Amy", "Paul", "Alice", "Kate", "Mark", "Sarah", "David")

Corruption = Literal["swap", "abc"]
"""`swap` has the other person give the drink. `abc` replaces all three names, so a pair shares almost no prefix."""


class Task(NamedTuple):
    site: Literal["residual", "head"]
    clean: list[list[int]]
    corrupt: list[list[int]]
    correct: list[int]
    incorrect: list[int]
    layers: list[int] | None = None
    """None stands for all, and only ours is ever given fewer."""


def build_task(setup: Setup, site: Any, corruption: Corruption, n_pairs: int = N_PAIRS, seed: int = 0) -> Task:
    encode = _encode_words if setup.shape else AutoTokenizer.from_pretrained(setup.model).encode
    draws = np.random.default_rng(seed)
    task = Task(site, [], [], [], [])
    for number in range(n_pairs):
        recipient, giver, *strangers = draws.choice(_NAMES, 5, replace=False)
        opening = (recipient, giver) if number % 2 else (giver, recipient)
        corrupt_names = (*opening, recipient) if corruption == "swap" else strangers
        task.clean.append(encode(_TEMPLATE.format(*opening, giver)))
        task.corrupt.append(encode(_TEMPLATE.format(*corrupt_names)))
        task.correct.extend(encode(f" {recipient}"))
        task.incorrect.extend(encode(f" {giver}"))
    return task


def build_model(setup: Setup) -> Any:
    if setup.shape is None:
        model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)
    else:
        torch.manual_seed(0)
        config = GPT2Config(**setup.shape, eos_token_id=0, architectures=["GPT2LMHeadModel"])
        model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype)
    return model.to(setup.device).eval().requires_grad_(False)


def _encode_words(text: str) -> list[int]:
    """Give each word its index in a list, because the tiny model has no tokenizer."""
    vocabulary = [*_NAMES, *_TEMPLATE.split()]
    return [2 + vocabulary.index(word) for word in text.split()]
