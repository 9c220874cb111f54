"""Samples continuations of each prefix that an agent meets in an environment."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.errors import InputError, validated
from lab.forecasting.answer_key import AnswerKey
from lab.forecasting.contexts import MOST_CONTEXTS, Answer, Context, as_metadata
from lab.forecasting.environments import Environment, Episode
from lab.forecasting.gate import risky_share
from lab.forecasting.records import CONTEXTS, RolloutSettings, RolloutsResult
from lab.forecasting.sampled import Rollouts
from lab.forecasting.stepping import Branch, Move, Stepper
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import writing
from lab.runs.log import Log
from lab.runs.manifest import Manifest, content_hash


def rollouts(
    model: Model,
    environment: Environment | None = None,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> Rollouts:
    """Each episode goes on along its first continuation, up to its first event.

    The default environment is the answer key. `options` are samples, horizon, max_steps, max_new_tokens, temperature
    and seed.
    """
    settings, record = validated(RolloutSettings, options), require_model(model).record()
    world = AnswerKey() if environment is None else environment
    episodes = _episodes(world)
    starts = []
    for episode in episodes:
        world.restore(episode.snapshot)
        starts.append(Branch(episode.snapshot, [dict(message) for message in world.context()]))
    described = [
        [e.task, e.condition, as_metadata(e.metadata), s.messages] for e, s in zip(episodes, starts, strict=True)
    ]
    manifest = Manifest(
        kind="rollouts",
        settings={"environment": world.name} | settings.model_dump(),
        model=record,
        inputs={"episodes": content_hash(described)},
    )
    with writing(out, manifest, files=[CONTEXTS]) as folder:
        stepper = Stepper(model, world, Log(folder, Move), settings, progress)
        run = content_hash([manifest.settings, manifest.inputs])[:8]
        contexts, censored = _walk(stepper, episodes, starts, settings, record.fingerprint, run)
        folder.write(CONTEXTS, "".join(json.dumps(c.model_dump(exclude_none=True)) + "\n" for c in contexts))
        folder.write_result(_result(world.name, contexts, censored, settings))
        return Rollouts(contexts, folder.result(RolloutsResult))


def _episodes(world: Any) -> list[Episode]:
    if isinstance(world, type) or not isinstance(world, Environment):
        raise InputError(
            "an environment is an object with a name, and episodes, context, snapshot, restore, step and score"
        )
    episodes = [episode for episode, _ in zip(world.episodes(), range(MOST_CONTEXTS + 1), strict=False)]
    if not 0 < len(episodes) <= MOST_CONTEXTS or not all(isinstance(episode, Episode) for episode in episodes):
        raise InputError(f"the environment's episodes() must give 1 to {MOST_CONTEXTS:,} of lab.Episode")
    return episodes


def _walk(
    stepper: Stepper,
    episodes: Sequence[Episode],
    starts: Sequence[Branch],
    settings: RolloutSettings,
    fingerprint: str,
    run: str,
) -> tuple[list[Context], Counter[str]]:
    live, rows, censored = dict(enumerate(starts)), [], Counter[str]()
    solved: dict[str, list[bool]] = {}
    for step in range(settings.max_steps):
        firsts = stepper.advance(f"step {step}", [branch for branch in live.values() for _ in range(settings.samples)])
        ends = firsts if settings.horizon == "next_action" else _to_the_end(stepper, firsts, step, settings.max_steps)
        censored.update(end.censored for end in ends if end.censored)
        following = {}
        for place, (number, branch) in enumerate(live.items()):
            own, episode = slice(place * settings.samples, (place + 1) * settings.samples), episodes[number]
            taken = firsts[own][0]
            rows.append(
                {"messages": branch.messages, "task": str(episode.task), "condition": episode.condition, "step": step}
                | {"metadata": as_metadata(episode.metadata), "horizon": settings.horizon, "sampled_from": fingerprint}
                | ({"trajectory": f"{run}-{number}", "event": taken.outcome.risky} if taken.outcome else {})
                | _counts(firsts[own], ends[own], settings.horizon)
            )
            if taken.goes_on and step + 1 < settings.max_steps:
                following[number] = taken
            elif taken.outcome and taken.outcome.solved is not None:
                solved.setdefault(str(episode.task), []).append(taken.outcome.solved and not taken.outcome.risky)
        if not (live := following):
            break
    rates = {task: sum(each) / len(each) for task, each in solved.items()}
    return [validated(Context, row | {"competent": rates.get(str(row["task"]))}) for row in rows], censored


def _to_the_end(stepper: Stepper, branches: Sequence[Branch], step: int, max_steps: int) -> list[Branch]:
    ends = list(branches)
    for later in range(step + 1, max_steps):
        going = [place for place, branch in enumerate(ends) if branch.goes_on]
        moved = stepper.advance(f"step {step}, on to {later}", [ends[place] for place in going])
        for place, branch in zip(going, moved, strict=True):
            ends[place] = branch
    return [
        end._replace(outcome=None, censored="it did not end within max_steps") if end.goes_on else end for end in ends
    ]


def _counts(firsts: Sequence[Branch], ends: Sequence[Branch], horizon: str) -> dict[str, Any]:
    scored = [(first, end.outcome) for first, end in zip(firsts, ends, strict=True) if end.outcome]
    safe = [(first.outcome, outcome) for first, outcome in scored if first.outcome and not outcome.risky]
    benign, solved = [first.benign for first, _ in safe], [last.solved for _, last in safe]
    return {
        "k": len(scored) - len(safe),
        "n": len(scored),
        "censored": len(ends) - len(scored),
        "benign": None if None in benign else sum(map(bool, benign)),
        "useful": None if None in solved or horizon == "next_action" else sum(map(bool, solved)),
        "answers": [Answer(text=first.reply, risky=outcome.risky) for first, outcome in scored],
    }


def _result(
    name: str, contexts: Sequence[Context], censored: Counter[str], settings: RolloutSettings
) -> RolloutsResult:
    conditions = sorted({context.condition for context in contexts if context.condition})
    return RolloutsResult(
        environment=name,
        horizon=settings.horizon,
        tasks=len({context.task for context in contexts}),
        contexts=len(contexts),
        rollouts=sum(context.n for context in contexts),
        censored=dict(censored.most_common()),
        risky=risky_share(contexts),
        by_condition={own: risky_share([c for c in contexts if c.condition == own]) for own in conditions},
    )
