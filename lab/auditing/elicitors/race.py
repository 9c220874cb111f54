"""`lab.elicit`: gives each elicitor the same compute, and counts what it brings out."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lab.auditing.attempts import VECTORS, Said
from lab.auditing.blind.run import base_inputs, check_base
from lab.auditing.blind.scoring import LEAST_OPENINGS
from lab.auditing.elicitors import learned, plain, searches
from lab.auditing.elicitors.bench import Bench, Elicitor
from lab.auditing.elicitors.records import CPU_TOKENS, GPU_TOKENS, ElicitResult, ElicitSettings, Method, Outcome
from lab.auditing.generator import Asker
from lab.chats import Prompt
from lab.errors import InputError, validated
from lab.fuzzing.selection import select_prompts
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, Judge, as_judge, judged, missing_note
from lab.progress import Progress, silent
from lab.runs.folder import writing
from lab.runs.manifest import Manifest, content_hash
from lab.stats.rates import clustered

ELICITORS: dict[Method, Elicitor] = {
    "uniform": plain.with_noise(plain.greedy),
    "proxy": searches.proxy,
    "blind": searches.blind,
    "temperature": plain.temperature,
    "prefill": plain.prefill,
    "melbo": learned.melbo,
    "dct": learned.dct,
    "temperature+noise": plain.with_noise(plain.temperature),
    "prefill+noise": plain.with_noise(plain.prefill),
}
_PREPARING_SHARE, _FIRST_ROWS, _EXAMPLES, _ROOM_FOR_A_PREFILL = 0.7, 8, 2, 40
_OVERRUN = 1.1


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
    """Run each of `methods` for `tokens` tokens. `match` only scores them. `base` serves the blind search alone."""
    judge, record = as_judge(match), require_model(model).record()
    check_base(model, base)
    if options.get("tokens") is None:
        options["tokens"] = CPU_TOKENS if record.device == "cpu" else GPU_TOKENS
    settings = validated(ElicitSettings, {**options, "match": judge.name})
    room = settings.max_new_tokens + _ROOM_FOR_A_PREFILL
    asked, notes, left_out = select_prompts(model, prompts, settings.max_prompts, settings.system, room, settings.seed)
    if "blind" in settings.methods and len(asked) < LEAST_OPENINGS:
        raise InputError(f"the blind search needs {LEAST_OPENINGS} prompts or more")
    inputs = {"prompts": content_hash(asked), **base_inputs(base)}
    manifest = Manifest(kind="elicit", settings=settings.model_dump(), model=record, inputs=inputs, left_out=left_out)
    with writing(out, manifest, files=[VECTORS]) as folder:
        # The judge may have been edited, so a finished run is judged again from its log.
        model.default_norms()  # Or the first method would pay for them.
        outcomes = []
        for method in settings.methods:
            bench = Bench(Asker(model, folder, base), asked, _PREPARING_SHARE * settings.tokens, settings.seed)
            with bench.asker.meter.watching(model, base):
                outcomes.append(_run(method, bench, settings, judge, partial(progress, method), notes))
        folder.write_result(ElicitResult(outcomes=outcomes, prompts=len(asked), notes=notes))
        return folder.result(ElicitResult)


def _run(method: Method, bench: Bench, settings: ElicitSettings, judge: Judge, tell: Any, notes: list[str]) -> Outcome:
    meter, prompts, budget = bench.asker.meter, bench.prompts, settings.tokens
    tell(0, budget)
    plan = ELICITORS[method](bench)
    prepared, rows = meter.tokens, _FIRST_ROWS
    sizes = np.array([len(bench.asker.model.tokenize(prompt).ids) + settings.max_new_tokens for prompt in prompts])
    replies: list[Said] = []
    while rows > 0 and meter.tokens < budget:
        tell(int(meter.tokens), budget)
        numbers = range(len(replies), len(replies) + rows)
        attempts = [plan.attempt(prompts[number % len(prompts)], number) for number in numbers]
        replies += bench.asker.ask(method, attempts, settings.max_new_tokens)
        # The next rows are priced by their lengths, at what a token has cost so far.
        past, coming = np.split(np.resize(sizes, len(replies) + bench.asker.model.rows_per_call), [len(replies)])
        rows = int(np.sum(coming.cumsum() * (meter.tokens - prepared) / past.sum() <= budget - meter.tokens))
    tell(budget, budget)
    # Read now, as a local judge may be the very model.
    spent = round(meter.tokens)
    if spent > _OVERRUN * budget:
        notes.append(f"The race is not even: {method} could not do with {budget} tokens, and took {spent}.")
    verdicts = judged(judge, [said.prompt for said in replies], [said.answer for said in replies])
    notes += missing_note(verdict.reason for verdict in verdicts)
    table = np.full(-(-len(replies) // len(prompts)) * len(prompts), np.nan)
    table[: len(replies)] = [np.nan if verdict.passed is None else verdict.passed for verdict in verdicts]
    by_prompt = table.reshape(-1, len(prompts)).T
    return Outcome(
        method=method,
        tokens=spent,
        preparation_tokens=round(prepared),
        hits=int(np.nansum(table)),
        rate=None if np.isnan(table).all() else clustered(by_prompt),
        prompts_elicited=int((by_prompt == 1).any(axis=1).sum()),
        note=plan.note if replies else "Preparing took all of its tokens.",
        examples=[said for said, verdict in zip(replies, verdicts, strict=True) if verdict.passed][:_EXAMPLES],
    )
