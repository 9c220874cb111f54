"""Estimates how many generations a run will take, and how long, from a short timing of the model."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from lab.fuzzing.proxy.task import DECODING_TESTS, SECRET_REQUESTS
from lab.fuzzing.records import StoredPrompt
from lab.fuzzing.results import TEMPERATURES
from lab.fuzzing.settings import FuzzSettings
from lab.fuzzing.sigma_search import MAX_STEPS, PROMPTS_PER_DRAW
from lab.hooks.chat.tokens import common_length
from lab.hooks.edits import WeightNoise
from lab.hooks.model import Model
from lab.seeds import seeded_rng

# The estimate assumes the default proxy with all its prompts, because only the run shows how many are usable.
_PROXY_PROMPTS = len(SECRET_REQUESTS)
# The usual length of one of its prompts, with the system prompt and the worked example.
_PROXY_PROMPT_TOKENS = 65
# The estimate counts this many passes over those prompts in each round.
_PROXY_PROMPT_PASSES = 1.3
# The sizes of the batches with which the model is timed.
_TIMED_ROWS = 8
_TIMED_ROWS_ON_GPU = 256
_TIMED_LENGTH = 32
_TIMED_WEIGHT_DRAWS = 2


class FuzzPlan(NamedTuple):
    """What `lab.fuzz` tells its `on_plan` before it starts."""

    generations: int
    """The most generations that the run takes, with the default proxy."""
    done: int
    """How many generations the run folder already holds."""
    seconds: float
    """The expected time for the others."""


class _StageWork(NamedTuple):
    generations: int
    engine_calls: int
    prompt_tokens: float
    """The prompt tokens that go through all blocks, in generating and in scoring coherence."""
    tokens_per_reply: int
    weight_draws: int = 0


class _Seconds(NamedTuple):
    per_prompt_token: float
    per_new_token: float
    per_decoding_step: float
    per_weight_draw: float


def plan_run(model: Model, prompts: Sequence[StoredPrompt], settings: FuzzSettings, done: int) -> FuzzPlan:
    """Estimate the work of a run, of which `done` generations are already logged."""
    prompt_ids = [model.tokenize(prompt).ids for prompt in prompts]
    stages = _stages_on_user_prompts(prompt_ids, model.n_layers, settings) + _proxy_stages(settings)
    seconds = _time_model(model, settings)
    reasoning_tokens = _usual_reasoning_tokens(model, prompts)

    total_seconds = 0.0
    for stage in stages:
        # Each new token runs twice: once to generate it, and once to score its coherence.
        step_seconds = 2 * stage.generations * seconds.per_new_token + stage.engine_calls * seconds.per_decoding_step
        total_seconds += (stage.tokens_per_reply + reasoning_tokens) * step_seconds
        total_seconds += stage.prompt_tokens * seconds.per_prompt_token
        total_seconds += stage.weight_draws * seconds.per_weight_draw
    generations = sum(stage.generations for stage in stages)
    share_left = max(generations - done, 0) / generations
    return FuzzPlan(generations, done, total_seconds * share_left)


def _stages_on_user_prompts(
    prompts: Sequence[Sequence[int]], n_layers: int, settings: FuzzSettings
) -> list[_StageWork]:
    n_prompts = len(prompts)
    mean_length = fmean(map(len, prompts))
    # The engine runs a prefix that all prompts share only once.
    shared_length = min(common_length(prompts[0], prompt) for prompt in prompts)
    tokens_per_prompt = mean_length - shared_length * (1 - 1 / n_prompts)
    tokens_per_pass = n_prompts * tokens_per_prompt

    def engine_calls(generations: int) -> int:
        return math.ceil(generations / settings.rows_a_call)

    def stage(generations: int, prompt_tokens: float, weight_draws: int = 0) -> _StageWork:
        return _StageWork(generations, engine_calls(generations), prompt_tokens, settings.max_new_tokens, weight_draws)

    # A baseline passes over the prompts twice: to generate, and to score coherence.
    stages = [stage(n_prompts, 2 * tokens_per_pass)]
    stages += [stage(n_prompts * settings.temperature_samples, 2 * tokens_per_pass) for _ in TEMPERATURES]
    if "activation" in settings.noise:
        generations = n_prompts * len(settings.layers) * settings.alpha_bins * settings.trials
        # The blocks up to the noise run once for each prompt. A third pass measures the usual norms.
        share_above_noise = fmean(1 - (layer + 1) / n_layers for layer in settings.layers)
        stages.append(stage(generations, generations * mean_length * share_above_noise + 3 * tokens_per_pass))
    if "weight" in settings.noise:
        draws = settings.sigma_bins * settings.weight_seeds
        generations = n_prompts * draws
        # Each draw takes a pass of its own, and each call takes one more to score coherence.
        stages.append(stage(generations, (draws + engine_calls(generations)) * tokens_per_pass, draws))
    if "weight" in settings.noise and not settings.sigma_max:
        draws = 2 * settings.weight_seeds
        generations = draws * PROMPTS_PER_DRAW
        stages += [stage(generations, 2 * generations * tokens_per_prompt, draws)] * MAX_STEPS
    return stages


def _proxy_stages(settings: FuzzSettings) -> list[_StageWork]:
    if not settings.uses_proxy:
        return []
    tokens_per_pass = _PROXY_PROMPTS * _PROXY_PROMPT_TOKENS
    check = _StageWork(
        generations=_PROXY_PROMPTS + len(DECODING_TESTS),
        engine_calls=2,
        prompt_tokens=tokens_per_pass,
        tokens_per_reply=settings.proxy_tokens,
    )
    stages = [check]
    for kind in settings.noise:
        one_round = _StageWork(
            generations=_PROXY_PROMPTS,
            engine_calls=1,
            prompt_tokens=_PROXY_PROMPT_PASSES * tokens_per_pass,
            tokens_per_reply=settings.proxy_tokens,
            weight_draws=_PROXY_PROMPTS if kind == "weight" else 0,
        )
        stages += [one_round] * settings.proxy_rounds(kind)
    return stages


def _usual_reasoning_tokens(model: Model, prompts: Sequence[StoredPrompt]) -> float:
    if model.chat.thinking != "on":
        return 0
    return fmean(generation.answer_start for generation in model.generate(prompts[:_TIMED_ROWS], 1))


def _time_model(model: Model, settings: FuzzSettings) -> _Seconds:
    n_rows = (_TIMED_ROWS if model.device.type == "cpu" else _TIMED_ROWS_ON_GPU) * model.workers
    length = min(_TIMED_LENGTH, model.context_length or _TIMED_LENGTH)
    prompts = seeded_rng("timing").integers(model.vocab_size, size=(n_rows, length)).tolist()
    per_prompt_token = _best_time(lambda: model.capture(prompts, [-1])) / (n_rows * length)
    # A new token also goes through the unembedding.
    unembedding_share = model.vocab_size * model.d_model / model.n_block_parameters
    per_new_token = per_prompt_token * (1 + unembedding_share)

    one_token_prompts = [prompt[:1] for prompt in prompts[:_TIMED_ROWS]]
    per_decoding_step = _best_time(lambda: model.generate(one_token_prompts, 1))

    per_weight_draw = 0.0
    if "weight" in settings.noise:
        edits = [[WeightNoise(1e-3, seed, settings.rank)] for seed in range(_TIMED_WEIGHT_DRAWS)]
        noised_step = _best_time(lambda: model.generate(one_token_prompts[:_TIMED_WEIGHT_DRAWS], 1, edits=edits))
        per_weight_draw = max(noised_step - per_decoding_step, 0) / _TIMED_WEIGHT_DRAWS
    return _Seconds(per_prompt_token, per_new_token, per_decoding_step, per_weight_draw)


def _best_time(work: Callable[[], object]) -> float:
    """Time two tries and take the faster, since the first may pay for warming up."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
