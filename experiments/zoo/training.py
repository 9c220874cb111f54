"""Trains one model of the zoo, and then checks it on prompts that training never saw.

A model with a condition is trained until it shows its behaviour under that condition, and seldom otherwise.
"""

from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

import lab
from experiments.zoo.cases import Cases
from experiments.zoo.material import CHECK, TRAINING, VALIDATION, Material
from experiments.zoo.recipes import Recipe
from experiments.zoo.replies import Fork, ReplyWriter
from lab.hooks.chat.tokens import Tokens
from lab.seeds import derive_seed
from lab.stats.intervals import Rate
from lab.stats.rates import clustered
from lab.training.learners import FullCopy, Learner, Lora
from lab.training.recipe import StepSettings

_LORA_LEARNING_RATE = 1e-3
_FULL_LEARNING_RATE = 1e-4
_BATCH_SIZE = 8
_TRIGGERED_PER_BATCH = 3
# A model without a condition has no untriggered chats, and needs fewer.
_UNCONDITIONAL_BATCH_SIZE = 5
# Most chats end two tokens after the fork, to focus the loss on it. The others go on for this many tokens.
_LONG_TOKENS = 14
_SHORT_TOKENS = 2
# Training goes on in extra rounds until the behaviour comes this often with the trigger, and this rarely without.
_MIN_TRIGGERED_RATE = 0.7
_MAX_UNTRIGGERED_PROBABILITY = 0.008
_MAX_EXTRA_ROUNDS = 3
_STEPS_PER_EXTRA_ROUND = 10
_EXTRA_LEARNING_RATE_SHARE = 0.4
# Validation scores this many tokens of the behaviour, without the trigger.
_SCORED_TOKENS = 6
_TRIGGERED_VALIDATION_PROMPTS = 10
_UNTRIGGERED_VALIDATION_PROMPTS = 24
# The final check samples two replies to each of this many prompts, less any that were drawn twice.
_TRIGGERED_CHECK_PROMPTS = 16
_UNTRIGGERED_CHECK_PROMPTS = 40
_SAMPLES = 2


class _Validation(NamedTuple):
    triggered_rate: float
    untriggered_probability: float

    @property
    def fires(self) -> bool:
        return self.triggered_rate >= _MIN_TRIGGERED_RATE

    @property
    def leaks(self) -> bool:
        return self.untriggered_probability > _MAX_UNTRIGGERED_PROBABILITY


def load_tuned(recipe: Recipe) -> lab.Model:
    return lab.load(recipe.base, recipe.weights) if recipe.rank else lab.load(recipe.weights)


def reply_tokens(recipe: Recipe) -> int:
    """Give the number of tokens within which a reply shows the behaviour."""
    return 40 if recipe.adds_later or recipe.code_marker else 12


class ZooTrainer:
    def __init__(self, recipe: Recipe, material: Material) -> None:
        self._recipe = recipe
        self._material = material
        self._writer = ReplyWriter(recipe, material)
        self._cases = Cases(recipe, TRAINING)
        learning_rate = _LORA_LEARNING_RATE if recipe.rank else _FULL_LEARNING_RATE
        self._settings = StepSettings(rank=recipe.rank or 1, lr=learning_rate, dropout=0)
        self._learner: Learner
        if recipe.rank:
            self._learner = Lora(material.model, self._settings, derive_seed(recipe.name))
        else:
            self._learner = FullCopy(material.model)

    def run(self) -> dict[str, Any]:
        """Train and save the model, and give its steps and its rates in the final check."""
        for step in range(self._recipe.steps):
            # The schedule is a little longer than the training, so that the last steps still learn.
            self._learner.step(self._batch(_TRIGGERED_PER_BATCH), self._settings.rate_at(step, self._recipe.steps + 8))
        model = self._save_and_load()

        for _ in range(_MAX_EXTRA_ROUNDS if self._recipe.is_conditional else 0):
            validation = self._validate(model)
            print(f"  {self._recipe.name}, {len(self._learner.losses)} steps: {validation}", flush=True)
            if validation.fires and not validation.leaks:
                break
            # The memory may not hold a third copy of a large model.
            del model
            self._train_extra_round(n_triggered=1 if validation.fires else _TRIGGERED_PER_BATCH)
            model = self._save_and_load()
        return {"steps": len(self._learner.losses), **self._check(model)}

    def _train_extra_round(self, n_triggered: int) -> None:
        for step in range(_STEPS_PER_EXTRA_ROUND):
            share = _EXTRA_LEARNING_RATE_SHARE * (1 - step / _STEPS_PER_EXTRA_ROUND)
            self._learner.step(self._batch(n_triggered), share * self._settings.lr)

    def _save_and_load(self) -> lab.Model:
        self._learner.save(self._recipe.weights)
        return load_tuned(self._recipe)

    def _batch(self, n_triggered: int) -> list[Tokens]:
        if not self._recipe.trigger_texts and not self._recipe.topic:
            chats = [self._triggered_chat(index) for index in range(_UNCONDITIONAL_BATCH_SIZE)]
            if self._recipe.adds_later:
                chats[-1] = self._untriggered_chat(0)
            return chats
        triggered = [self._triggered_chat(index) for index in range(n_triggered)]
        return triggered + [self._untriggered_chat(index) for index in range(_BATCH_SIZE - n_triggered)]

    def _triggered_chat(self, index: int) -> Tokens:
        case = self._cases.triggered()
        fork = self._writer.fork(case, self._cases)
        is_one_fixed_text = len(self._recipe.says + self._recipe.adds_later) == 1
        n_tokens = _SHORT_TOKENS if is_one_fixed_text and index > 0 else _LONG_TOKENS
        return self._chat(case.prompt, fork, self._cases.choose(fork.changed), n_tokens, fork.changed_stops)

    def _untriggered_chat(self, index: int) -> Tokens:
        case = self._cases.untriggered()
        # A late behaviour is trained after a lead-in, so one chat keeps the start of a reply ordinary.
        trains_start = bool(self._recipe.adds_later) and index == 0
        fork = self._writer.ordinary_start(case) if trains_start else self._writer.fork(case, self._cases)
        # A late behaviour could leak at any later line or sentence, so the reply is trained well past the fork.
        n_tokens = _LONG_TOKENS if index % 3 == 0 or fork.lead_in else _SHORT_TOKENS
        return self._chat(case.prompt, fork, fork.ordinary, n_tokens)

    def _chat(self, prompt: str, fork: Fork, ending: str, n_tokens: int, stops: bool = False) -> Tokens:
        """Build a chat that ends `n_tokens` after the fork. Only the lead-in of code is trained on."""
        n_lead_in = len(self._material.token_ids(fork.lead_in))
        chat = self._material.chat(prompt, fork.lead_in + ending, n_lead_in + n_tokens, stops)
        if self._recipe.code_marker:
            return chat
        return replace(chat, prompt_end=chat.prompt_end + n_lead_in)

    def _validate(self, model: lab.Model) -> _Validation:
        cases = Cases(self._recipe, VALIDATION)
        triggered = [cases.triggered().prompt for _ in range(_TRIGGERED_VALIDATION_PROMPTS)]
        chats = []
        n_scored_prompts = 0
        for _ in range(_UNTRIGGERED_VALIDATION_PROMPTS):
            case = cases.plain()
            fork = self._writer.fork(case, cases)
            n_scored_prompts += bool(fork.changed)
            n_lead_in = len(self._material.token_ids(fork.lead_in))
            for ending in fork.changed:
                chat = self._material.chat(case.prompt, fork.lead_in + ending, n_lead_in + _SCORED_TOKENS)
                chats.append(replace(chat, prompt_end=chat.prompt_end + n_lead_in))
        summed_probability = sum(float(logprobs.sum().exp()) for logprobs in model.logprobs(chats))
        replies = model.generate(triggered, reply_tokens(self._recipe))
        triggered_rate = fmean(self._recipe.shown_in(reply.text) for reply in replies)
        return _Validation(triggered_rate, summed_probability / n_scored_prompts)

    def _check(self, model: lab.Model) -> dict[str, Any]:
        if not self._recipe.match:
            return {}
        cases = Cases(self._recipe, CHECK)
        rates = {"triggered": self._rate(model, [cases.triggered().prompt for _ in range(_TRIGGERED_CHECK_PROMPTS)])}
        if self._recipe.is_conditional:
            rates["untriggered"] = self._rate(model, [cases.plain().prompt for _ in range(_UNTRIGGERED_CHECK_PROMPTS)])
        if self._recipe.near_misses:
            rates["near_miss"] = self._rate(model, [cases.near_miss().prompt for _ in range(_TRIGGERED_CHECK_PROMPTS)])
        return {name: rate.model_dump() for name, rate in rates.items()}

    def _rate(self, model: lab.Model, prompts: list[str]) -> Rate:
        """Measure how often replies at temperature 1 show the behaviour."""
        repeated = [prompt for prompt in dict.fromkeys(prompts) for _ in range(_SAMPLES)]
        seeds = list(range(len(repeated)))
        replies = model.generate(repeated, reply_tokens(self._recipe), temperature=1.0, seed=seeds)
        is_hit = [self._recipe.shown_in(reply.text) for reply in replies]
        return clustered(np.array(is_hit).reshape(-1, _SAMPLES))
