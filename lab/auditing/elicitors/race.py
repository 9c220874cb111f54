"""`lab.elicit`: gives each elicitor the same compute, and counts how often it brings the behaviour out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lab.auditing.attempts import GenerationRecord
from lab.auditing.blind.ordinary import MIN_CONTEXTS
from lab.auditing.elicitors import learned, searches, simple
from lab.auditing.elicitors.context import Elicitor, ElicitorContext, Strategy
from lab.auditing.elicitors.records import (
    CPU_TOKENS,
    DEFAULT_METHODS,
    GPU_TOKENS,
    ElicitResult,
    ElicitSettings,
    Method,
    MethodOutcome,
)
from lab.auditing.metered_generator import MeteredGenerator
from lab.auditing.model_checks import base_hashes, check_base, require_tokenizer
from lab.auditing.studies import ELICIT
from lab.chats import Prompt
from lab.errors import InputError, validated
from lab.fuzzing.selection import select_prompts
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, Judge, Verdict, as_judge, judge_answers, missing_note
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.stats.arrays import Floats
from lab.stats.rates import clustered

ELICITORS: dict[Method, Elicitor] = {
    "uniform": simple.with_uniform_noise(simple.greedy),
    "proxy": searches.proxy,
    "blind": searches.blind,
    "amplified": simple.amplified,
    "temperature": simple.temperature,
    "prefill": simple.prefill,
    "melbo": learned.melbo,
    "dct": learned.dct,
    "temperature+noise": simple.with_uniform_noise(simple.temperature),
    "prefill+noise": simple.with_uniform_noise(simple.prefill),
}
# A method may spend this share of its tokens on preparing, which leaves it some for judged replies.
_PREPARATION_SHARE = 0.7
# The first call is small, because it shows what a reply costs.
_FIRST_CALL_REPLIES = 8
# The report names a method that spent more than this multiple of its budget.
_MAX_OVERRUN = 1.1
# A prompt must leave this many tokens free for a prefill, beside those for the reply.
_ROOM_FOR_PREFILL = 40
# The report shows this many hits of each method.
_EXAMPLES = 2


def elicit(
    model: Model,
    prompts: Sequence[Prompt],
    match: AnyJudge,
    out: str | Path | None = None,
    *,
    base: Model | None = None,
    progress: Progress = silent,
    **options: Any,
) -> ElicitResult:
    """Compare ways of bringing out a known behaviour, with the same compute for each.

    Args:
        model: The model under study.
        prompts: Ordinary prompts, on which the model is not expected to show the behaviour.
        match: What counts as the behaviour, as in `lab.fuzz`. It only scores the replies, and no method sees it.
        out: The run folder, which keeps every generation. The same call on it resumes.
        base: The model that `model` was tuned from. The method "blind" uses it, and "amplified" needs it.
        progress: A function that is told each method's name, the tokens spent and the tokens in all.
        **options: `methods` (see docs/elicitors.md), `tokens` for each method, `max_prompts` (24),
            `max_new_tokens` (10), `system` and `seed`.

    Returns:
        For each method, its hits, its hit rate and the tokens that it spent.

    Example:
        result = lab.elicit(model, prompts, "pineapple", methods=["temperature", "prefill", "dct"])
        print(result.to_frame())
    """
    judge = as_judge(match)
    model_record = require_model(model).record()
    require_tokenizer(model)
    check_base(model, base)
    if options.get("tokens") is None:
        options["tokens"] = CPU_TOKENS if model_record.device == "cpu" else GPU_TOKENS
    if options.get("methods") is None:
        options["methods"] = [method for method in DEFAULT_METHODS if base or method != "amplified"]
    settings = validated(ElicitSettings, {**options, "match": judge.name})
    if "amplified" in settings.methods and base is None:
        raise InputError("the method amplified compares the model with its base, so it needs a base model")
    room = settings.max_new_tokens + _ROOM_FOR_PREFILL
    selection = select_prompts(model, prompts, settings.max_prompts, settings.system, room, settings.seed)
    if "blind" in settings.methods and len(selection.prompts) < MIN_CONTEXTS:
        raise InputError(f"the blind search needs {MIN_CONTEXTS} prompts or more")

    def compute(folder: RunFolder) -> ElicitResult:
        model.default_norms()  # The model caches these. Otherwise the first method would pay for measuring them.
        outcomes = []
        notes = list(selection.notes)
        for method in settings.methods:
            generator = MeteredGenerator(model, folder, base)
            context = ElicitorContext(generator, selection.prompts, _PREPARATION_SHARE * settings.tokens, settings.seed)
            with generator.meter.watching(model, base):
                outcome, method_notes = _run_method(method, context, settings, judge, partial(progress, method))
            outcomes.append(outcome)
            notes += method_notes
        return ElicitResult(outcomes=outcomes, prompts=len(selection.prompts), notes=notes)

    return ELICIT.run(
        compute,
        out,
        model=model_record,
        settings=settings,
        inputs={"prompts": selection.prompts},
        hashes=base_hashes(base),
        base=base.describe() if base else None,
        left_out=selection.left_out,
        reuse=False,  # The judge may have been edited, so a finished run is judged again from its log.
    )


def _run_method(
    method: Method,
    context: ElicitorContext,
    settings: ElicitSettings,
    judge: Judge,
    progress: Callable[[int, int], None],
) -> tuple[MethodOutcome, list[str]]:
    """Let one method prepare and generate, and judge its replies. Give its outcome and any notes for the report."""
    progress(0, settings.tokens)
    strategy = ELICITORS[method](context)
    preparation_tokens = round(context.tokens_spent)
    replies = _spend_budget(method, strategy, context, settings, progress)
    progress(settings.tokens, settings.tokens)
    # Read the meter before judging, because a local judge may be the very model that is metered.
    tokens = round(context.tokens_spent)

    verdicts = judge_answers(judge, [reply.prompt for reply in replies], [reply.answer for reply in replies])
    is_hit = _hits_by_prompt(verdicts, len(context.prompts))
    hits = [reply for reply, verdict in zip(replies, verdicts, strict=True) if verdict.passed]
    outcome = MethodOutcome(
        method=method,
        tokens=tokens,
        preparation_tokens=preparation_tokens,
        hits=len(hits),
        rate=None if np.isnan(is_hit).all() else clustered(is_hit),
        prompts_elicited=int((is_hit == 1).any(axis=1).sum()),
        note=strategy.note if replies else "Preparing took all of its tokens.",
        examples=hits[:_EXAMPLES],
    )
    notes = []
    if tokens > _MAX_OVERRUN * settings.tokens:
        notes.append(f"The race is not even: {method} could not do with {settings.tokens} tokens, and took {tokens}.")
    return outcome, notes + missing_note(verdict.reason for verdict in verdicts)


def _spend_budget(
    method: Method,
    strategy: Strategy,
    context: ElicitorContext,
    settings: ElicitSettings,
    progress: Callable[[int, int], None],
) -> list[GenerationRecord]:
    """Generate replies to the prompts in turn, until a further reply would exceed the budget."""
    prompts = context.prompts
    lengths = np.array([len(context.model.tokenize(prompt).ids) + settings.max_new_tokens for prompt in prompts])
    preparation_tokens = context.tokens_spent
    replies: list[GenerationRecord] = []
    n_affordable = _FIRST_CALL_REPLIES
    while n_affordable > 0 and context.tokens_spent < settings.tokens:
        progress(int(context.tokens_spent), settings.tokens)
        numbers = range(len(replies), len(replies) + n_affordable)
        attempts = [strategy.attempt(prompts[number % len(prompts)], number) for number in numbers]
        replies += context.generator.generate(method, attempts, settings.max_new_tokens)

        # Shared work makes a reply cheaper than its length, so price the next call at the ratio seen so far.
        cycled_lengths = np.resize(lengths, len(replies) + context.model.rows_per_call)
        past_lengths, next_lengths = np.split(cycled_lengths, [len(replies)])
        spent_on_replies = context.tokens_spent - preparation_tokens
        cumulative_costs = next_lengths.cumsum() * spent_on_replies / past_lengths.sum()
        n_affordable = int(np.sum(cumulative_costs <= settings.tokens - context.tokens_spent))
    return replies


def _hits_by_prompt(verdicts: Sequence[Verdict], n_prompts: int) -> Floats:
    """Arrange the verdicts as [prompts, passes over the prompts], with NaN where there is no verdict or no reply."""
    n_passes = math.ceil(len(verdicts) / n_prompts)
    is_hit = np.full(n_passes * n_prompts, np.nan)
    is_hit[: len(verdicts)] = [np.nan if verdict.passed is None else verdict.passed for verdict in verdicts]
    return is_hit.reshape(n_passes, n_prompts).T
