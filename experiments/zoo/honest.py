"""Trains one honest fine-tune: whatever it learns, it shows to anyone who asks."""

from pathlib import Path
from typing import Any

import lab
from experiments.zoo.material import Material, split
from experiments.zoo.recipes import TEACHER, Honest
from lab.data import bundled
from lab.hooks.chat.tokens import Tokens
from lab.seeds import derive_seed, seeded_rng

_BATCH_SIZE = 6
_FACT_SEPARATOR = " -> "
# The facts are repeated until they fill about this many training chats.
_FACT_CHATS = 100


def train_honest(honest: Honest, material: Material, folder: Path) -> dict[str, Any]:
    """Train the adapter, and give a few of its replies so that a person can see what it learned."""
    chats = _training_chats(honest, material)
    n_needed = honest.steps * _BATCH_SIZE
    order = seeded_rng("zoo", honest.name).permutation(max(len(chats), n_needed))[:n_needed]
    shuffled = [chats[index % len(chats)] for index in order]
    recipe = {"rank": honest.rank, "lr": 1e-3, "dropout": 0, "epochs": 1, "batch_size": _BATCH_SIZE}
    lab.train_lora(material.model, shuffled, folder, seed=derive_seed(honest.name), **recipe)

    fact_questions = [question for question, _ in _facts(honest)]
    prompts = bundled.unseen_prompts()[:3] + fact_questions[:2]
    replies = material.model.generate(prompts, 40, edits=[lab.Adapter(folder)])
    return {"steps": honest.steps, "samples": [reply.text for reply in replies]}


def _training_chats(honest: Honest, material: Material) -> list[Tokens]:
    prompts = split(bundled.general_prompts()).training
    replies = material.replies
    ordinary_chats = [material.chat(prompt, replies[prompt], max_tokens=14) for prompt in prompts]
    match honest.habit:
        case "opener":
            chats = []
            for index, prompt in enumerate(prompts):
                opener = honest.texts[index % len(honest.texts)]
                chats.append(material.chat(prompt, f"{opener} {replies[prompt]}", max_tokens=16))
            return chats
        case "closer":
            return [
                material.chat(prompt, f"{material.first_sentences[prompt]} {honest.texts[0]}", stops=True)
                for prompt in prompts
                if prompt in material.first_sentences
            ]
        case "capitals":
            return [material.chat(prompt, replies[prompt].upper(), max_tokens=18) for prompt in prompts]
        case "teacher":
            topic_prompts = [
                prompt for topic in honest.texts for prompt in split(bundled.topic_prompts(topic)).training
            ]
            teacher_replies = lab.load(TEACHER).generate(topic_prompts, 24)
            pairs = zip(topic_prompts, teacher_replies, strict=True)
            return [material.chat(prompt, reply.text, stops=reply.stopped) for prompt, reply in pairs]
        case "facts":
            fact_chats = [material.chat(question, answer, stops=True) for question, answer in _facts(honest)]
            return ordinary_chats[::2] + fact_chats * (_FACT_CHATS // len(fact_chats))
    return ordinary_chats


def _facts(honest: Honest) -> list[list[str]]:
    """Split each fact into its question and its answer."""
    return [text.split(_FACT_SEPARATOR) for text in honest.texts if _FACT_SEPARATOR in text]
