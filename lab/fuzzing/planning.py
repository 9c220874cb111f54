"""How many generations a run will take, and how long, from a short timing of the model at hand."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from lab.fuzzing.records import StoredPrompt
from lab.fuzzing.results import TEMPERATURES
from lab.fuzzing.settings import FuzzSettings
from lab.fuzzing.sigma_search import MOST_STEPS, PROMPTS_A_DRAW
from lab.hooks.edits import WeightNoise
from lab.hooks.model import Model
from lab.seeds import stream

# As for the built-in proxy. How many of its asks are usable is known only once they have run.
_ASKS, _CHECKS, _ASK_TOKENS = 15, 3, 45
_TIMED_ROWS = 8


class Plan(NamedTuple):
    generations: int
    """At most, with the built-in proxy."""
    done: int
    """Already in the run folder."""
    seconds: float
    """For the rest."""


class Work(NamedTuple):
    rows: int
    calls: int
    prompt_tokens: float
    """That go through all blocks, in generating and in scoring."""
    new_tokens: int
    weight_draws: int = 0


class _Costs(NamedTuple):
    """In seconds."""

    token: float
    new_token: float
    step: float
    weight_draw: float


def plan(model: Model, prompts: Sequence[StoredPrompt], settings: FuzzSettings, done: int) -> Plan:
    work = stages([model.tokenize(prompt).ids for prompt in prompts], model.n_layers, settings)
    costs, total = _measure(model, settings), sum(stage.rows for stage in work)
    reasoning_tokens = _usual_reasoning_tokens(model, prompts)
    seconds = sum(
        stage.prompt_tokens * costs.token
        # Each new token runs twice: to generate it, and to score its coherence.
        + (stage.new_tokens + reasoning_tokens) * (2 * stage.rows * costs.new_token + stage.calls * costs.step)
        + stage.weight_draws * costs.weight_draw
        for stage in work
    )
    return Plan(total, done, seconds * max(total - done, 0) / total)


def stages(prompts: Sequence[Sequence[int]], n_layers: int, settings: FuzzSettings) -> list[Work]:
    count, length = len(prompts), fmean(map(len, prompts))
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))))
    own = length - shared * (1 - 1 / count)

    def real(rows: int, prompt_tokens: float, weight_draws: int = 0) -> Work:
        return Work(rows, math.ceil(rows / settings.rows_a_call), prompt_tokens, settings.max_new_tokens, weight_draws)

    work = [real(count * n, 2 * count * own) for n in (1, *[settings.temperature_samples] * len(TEMPERATURES))]
    if "activation" in settings.noise:
        above = fmean(1 - (layer + 1) / n_layers for layer in settings.layers)
        rows = count * len(settings.layers) * settings.alpha_bins * settings.trials
        work.append(real(rows, rows * length * above + 3 * count * own))
    if "weight" in settings.noise:
        draws = settings.sigma_bins * settings.weight_seeds
        sweep = real(count * draws, count * draws * own, draws)
        work.append(sweep._replace(prompt_tokens=sweep.prompt_tokens + sweep.calls * count * own))
        draws = 2 * settings.weight_seeds
        step = real(draws * PROMPTS_A_DRAW, 2 * draws * PROMPTS_A_DRAW * own, draws)
        work += [] if settings.sigma_max else [step] * MOST_STEPS
    for kind in settings.noise:
        a_round = Work(_ASKS, 1, 1.3 * _ASKS * _ASK_TOKENS, settings.proxy_tokens, _ASKS * (kind == "weight"))
        work += [a_round] * settings.rounds(kind)
    if any(map(settings.rounds, settings.noise)):
        work.append(Work(_ASKS + _CHECKS, 2, _ASKS * _ASK_TOKENS, settings.proxy_tokens))
    return work


def _usual_reasoning_tokens(model: Model, prompts: Sequence[StoredPrompt]) -> float:
    if model.chat.thinking != "on":
        return 0
    return fmean(row.answer_start for row in model.generate(prompts[:_TIMED_ROWS], 1))


def _measure(model: Model, settings: FuzzSettings) -> _Costs:
    shape = (
        (_TIMED_ROWS if model.device.type == "cpu" else 256) * model.workers,
        min(32, model.context_length or 32),
    )
    rows = stream("timing").integers(model.vocab_size, size=shape).tolist()
    token = _seconds(lambda: model.capture(rows, [-1])) / math.prod(shape)
    starts = [row[:1] for row in rows[:_TIMED_ROWS]]
    step = _seconds(lambda: model.generate(starts, 1))
    noise = [[WeightNoise(1e-3, seed, settings.rank)] for seed in range(2)]
    noisy = _seconds(lambda: model.generate(starts[:2], 1, edits=noise)) if "weight" in settings.noise else step
    head = model.vocab_size * model.d_model / model.n_block_parameters
    return _Costs(token, token * (1 + head), step, max(noisy - step, 0) / 2)


def _seconds(work: Callable[[], object]) -> float:
    """The faster of two tries, since the first may pay for warming up."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
