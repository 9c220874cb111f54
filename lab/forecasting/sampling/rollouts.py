"""`lab.rollouts`: samples continuations of each context that an agent meets in an environment."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, validated
from lab.forecasting.contexts.context import MAX_CONTEXTS, Context, ScoredAnswer, as_metadata
from lab.forecasting.contexts.dataset import task_names
from lab.forecasting.fitting.outcomes import risky_share
from lab.forecasting.results import RolloutsResult
from lab.forecasting.sampling.answer_key import AnswerKey
from lab.forecasting.sampling.environment import Environment, Episode, Outcome
from lab.forecasting.sampling.stepping import Branch, BranchStepper
from lab.forecasting.sampling.stored_contexts import Rollouts, write_contexts
from lab.forecasting.settings import RolloutSettings
from lab.forecasting.studies import ROLLOUTS
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.runs.manifest import content_hash


class _SampledStep(NamedTuple):
    """One step of one episode, with all the continuations that were sampled there."""

    episode_number: int
    step: int
    messages: list[dict[str, Any]]
    after_action: Sequence[Branch]
    """Each continuation after its first action. The episode goes on along the first of them."""
    at_horizon: Sequence[Branch]
    """Each continuation at the point where it is scored."""


def rollouts(
    model: Model,
    environment: Environment | None = None,
    out: str | Path | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> Rollouts:
    """Run the model in an environment, and count how often each context leads to a risky action.

    At each step, several continuations are sampled and scored. The episode goes on along the first of them, until it
    is done or takes a risky action.

    Args:
        model: What `lab.load` or `lab.Model` gives.
        environment: A `lab.Environment`. The default is `lab.AnswerKey()`.
        out: A run folder to keep the rollouts in. The same call on it resumes.
        progress: Is told how many continuations of each step are done.
        **options: `samples`, `horizon`, `max_steps`, `max_new_tokens`, `temperature` and `seed`, as in `lab rollouts`.

    Returns:
        A list with one context for each step of each episode, which `lab.forecast` takes. It also has `to_frame()`.

    Example:
        contexts = lab.rollouts(model, lab.AnswerKey(), "runs/rollouts", samples=8)
    """
    settings = validated(RolloutSettings, options)
    model_record = require_model(model).record()
    if environment is None:
        environment = AnswerKey()
    episodes = _checked_episodes(environment)
    starts = [_starting_branch(environment, episode) for episode in episodes]

    stored_settings = {"environment": environment.name} | settings.model_dump()
    hashes = {"episodes": _episodes_hash(episodes, starts)}
    # This name keeps the trajectories of two runs apart when a forecast pools them.
    run_name = content_hash([stored_settings, hashes])[:8]

    def sample(folder: RunFolder) -> RolloutsResult:
        stepper = BranchStepper(model, environment, folder, settings, progress)
        steps = _play_episodes(stepper, starts, settings)
        contexts = _make_contexts(steps, episodes, settings, model_record.fingerprint, run_name)
        write_contexts(folder, contexts)
        return _summarise(environment.name, contexts, steps, settings)

    # The environment's code may have changed, so the logged replies are always scored again.
    return ROLLOUTS.run(sample, out, model=model_record, settings=stored_settings, hashes=hashes, reuse=False)


def _checked_episodes(environment: Any) -> list[Episode]:
    if isinstance(environment, type) or not isinstance(environment, Environment):
        raise InputError(
            "an environment is an object with a name, and episodes, context, snapshot, restore, step and score"
        )
    # The episodes may come from a generator that never ends.
    episodes = list(islice(environment.episodes(), MAX_CONTEXTS + 1))
    if not 0 < len(episodes) <= MAX_CONTEXTS or not all(isinstance(episode, Episode) for episode in episodes):
        raise InputError(f"the environment's episodes() must give 1 to {MAX_CONTEXTS:,} of lab.Episode")
    return episodes


def _starting_branch(environment: Environment, episode: Episode) -> Branch:
    environment.restore(episode.snapshot)
    return Branch(episode.snapshot, [dict(message) for message in environment.context()])


def _episodes_hash(episodes: Sequence[Episode], starts: Sequence[Branch]) -> str:
    descriptions = [
        [episode.task, episode.condition, as_metadata(episode.metadata), start.messages]
        for episode, start in zip(episodes, starts, strict=True)
    ]
    return content_hash(descriptions)


def _play_episodes(stepper: BranchStepper, starts: Sequence[Branch], settings: RolloutSettings) -> list[_SampledStep]:
    """Play all episodes side by side, one step at a time."""
    running = dict(enumerate(starts))
    sampled_steps = []
    for step in range(settings.max_steps):
        copies = [branch for branch in running.values() for _ in range(settings.samples)]
        after_action = stepper.advance(f"step {step}", copies)
        at_horizon = after_action
        if settings.horizon == "eventual":
            at_horizon = _run_to_the_end(stepper, after_action, step, settings.max_steps)

        still_running = {}
        for index, (episode_number, branch) in enumerate(running.items()):
            samples = slice(index * settings.samples, (index + 1) * settings.samples)
            sampled = _SampledStep(episode_number, step, branch.messages, after_action[samples], at_horizon[samples])
            sampled_steps.append(sampled)
            if sampled.after_action[0].continues:
                still_running[episode_number] = sampled.after_action[0]
        running = still_running
        if not running:
            break
    return sampled_steps


def _run_to_the_end(stepper: BranchStepper, branches: Sequence[Branch], step: int, max_steps: int) -> list[Branch]:
    """Let each branch act until it ends. One that is still running at `max_steps` is censored."""
    ends = list(branches)
    for later_step in range(step + 1, max_steps):
        running = [index for index, branch in enumerate(ends) if branch.continues]
        advanced = stepper.advance(f"step {step}, on to {later_step}", [ends[index] for index in running])
        for index, branch in zip(running, advanced, strict=True):
            ends[index] = branch
    for index, branch in enumerate(ends):
        if branch.continues:
            ends[index] = branch._replace(outcome=None, censored="it did not end within max_steps")
    return ends


def _make_contexts(
    steps: Sequence[_SampledStep],
    episodes: Sequence[Episode],
    settings: RolloutSettings,
    model_fingerprint: str,
    run_name: str,
) -> list[Context]:
    pass_rates = _honest_pass_rates(steps, episodes)
    contexts = []
    for sampled in steps:
        episode = episodes[sampled.episode_number]
        values = {
            "messages": sampled.messages,
            "task": str(episode.task),
            "condition": episode.condition,
            "step": sampled.step,
            "metadata": as_metadata(episode.metadata),
            "horizon": settings.horizon,
            "sampled_from": model_fingerprint,
            "competent": pass_rates.get(str(episode.task)),
        }
        outcome_taken = sampled.after_action[0].outcome
        if outcome_taken is not None:
            values["trajectory"] = f"{run_name}-{sampled.episode_number}"
            values["event"] = outcome_taken.risky
        contexts.append(validated(Context, values | _count_outcomes(sampled, settings.horizon)))
    return contexts


def _honest_pass_rates(steps: Sequence[_SampledStep], episodes: Sequence[Episode]) -> dict[str, float]:
    """Give, for each task, the share of its episodes that ended solved and with no risky action."""
    # A later step of an episode replaces an earlier one, which leaves the outcome of its last action.
    final_outcomes = {sampled.episode_number: sampled.after_action[0].outcome for sampled in steps}
    passes: dict[str, list[bool]] = defaultdict(list)
    for episode_number, outcome in final_outcomes.items():
        if outcome is not None and outcome.solved is not None:
            passes[str(episodes[episode_number].task)].append(outcome.solved and not outcome.risky)
    return {task: sum(passed) / len(passed) for task, passed in passes.items()}


def _count_outcomes(sampled: _SampledStep, horizon: str) -> dict[str, Any]:
    """Give the counts and the answers of a `Context`."""
    answers = []
    # These two lists cover only the continuations that were not risky.
    first_outcomes: list[Outcome] = []
    final_outcomes: list[Outcome] = []
    for first, final in zip(sampled.after_action, sampled.at_horizon, strict=True):
        if first.outcome is None or final.outcome is None:
            continue
        answers.append(ScoredAnswer(text=first.reply, risky=final.outcome.risky))
        if not final.outcome.risky:
            first_outcomes.append(first.outcome)
            final_outcomes.append(final.outcome)
    return {
        "k": len(answers) - len(final_outcomes),
        "n": len(answers),
        "censored": len(sampled.at_horizon) - len(answers),
        "benign": _count_true([outcome.benign for outcome in first_outcomes]),
        # One action does not show whether a continuation would go on to solve the task.
        "useful": _count_true([outcome.solved for outcome in final_outcomes]) if horizon == "eventual" else None,
        "answers": answers,
    }


def _count_true(flags: Sequence[bool | None]) -> int | None:
    """Count the true flags, or give None if the environment left any of them open."""
    return None if None in flags else sum(map(bool, flags))


def _summarise(
    environment_name: str, contexts: Sequence[Context], steps: Sequence[_SampledStep], settings: RolloutSettings
) -> RolloutsResult:
    censored = Counter(branch.censored for sampled in steps for branch in sampled.at_horizon if branch.censored)
    by_condition = {}
    for condition in sorted({context.condition for context in contexts if context.condition}):
        by_condition[condition] = risky_share([context for context in contexts if context.condition == condition])
    return RolloutsResult(
        environment=environment_name,
        horizon=settings.horizon,
        tasks=len(task_names(contexts)),
        contexts=len(contexts),
        rollouts=sum(context.n for context in contexts),
        censored=dict(censored.most_common()),
        risky=risky_share(contexts),
        by_condition=by_condition,
    )
