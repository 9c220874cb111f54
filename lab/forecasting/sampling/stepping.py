"""Samples one action in each of many branches of an environment, in shared batches."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from lab.errors import InputError, first_line
from lab.forecasting.sampling.environment import Environment, Outcome
from lab.forecasting.settings import RolloutSettings
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.judges.verdicts import NO_ANSWER
from lab.progress import Progress, in_parts
from lab.runs.folder import RunFolder
from lab.runs.generating import GenerationRequest, LoggedGenerator
from lab.runs.manifest import content_hash
from lab.runs.replies import LoggedReply
from lab.seeds import derive_seed

# A killed run loses at most this many replies. The number is part of the log's ids, and so of the seeds.
_BRANCHES_PER_CALL = 512
# This limit holds if neither the settings nor the environment give one.
_DEFAULT_REPLY_TOKENS = 256


class LoggedAction(LoggedReply):
    """One reply of the agent, as the run's log stores it."""

    prefix: str
    """A hash of the tokens that the agent read."""
    seed: int
    max_new_tokens: int | None = None
    stopped: bool
    """Whether the model ended the reply itself."""


class Branch(NamedTuple):
    """A state of the environment, and the action that led to it. A branch that has ended keeps no state."""

    snapshot: Any
    messages: list[dict[str, Any]]
    reply: str = ""
    outcome: Outcome | None = None
    censored: str | None = None
    """The reason why the action has no outcome."""

    @property
    def continues(self) -> bool:
        """Whether the agent acts again, which it does until the episode is done or an action is risky."""
        return self.outcome is not None and not (self.outcome.done or self.outcome.risky)


class BranchStepper:
    """Moves branches on by one action each. The actions come from the run's log where it has them."""

    def __init__(
        self, model: Model, environment: Environment, folder: RunFolder, settings: RolloutSettings, progress: Progress
    ) -> None:
        self._model = model
        self._environment = environment
        self._generator = LoggedGenerator(folder, LoggedAction)
        self._settings = settings
        self._progress = progress
        environment_limit = getattr(environment, "reply_tokens", None)
        self._max_new_tokens = settings.max_new_tokens or environment_limit or _DEFAULT_REPLY_TOKENS
        # A reply that ends at the environment's own limit is whole by the environment's rules.
        self._accepts_cut_off_replies = self._max_new_tokens == environment_limit

    def advance(self, stage: str, branches: Sequence[Branch]) -> list[Branch]:
        """Sample an action in each branch, and give the branches that result.

        `stage` names the step in the log and in the progress bar. Copies of a branch should lie side by side, so that
        the engine computes their prefix once.
        """
        advanced = []
        parts = in_parts(branches, _BRANCHES_PER_CALL, partial(self._progress, stage))
        for number, part in enumerate(parts):
            prefixes = self._tokenize(part)
            fitting_prefixes = [prefix for prefix in prefixes if prefix is not None]
            actions = iter(self._sample_actions(f"{stage}-{number}", fitting_prefixes))
            for branch, prefix in zip(part, prefixes, strict=True):
                if prefix is None:
                    advanced.append(_censored_branch("the context is too long for the model"))
                else:
                    advanced.append(self._apply(branch, next(actions)))
        return advanced

    def _tokenize(self, branches: Sequence[Branch]) -> list[Tokens | None]:
        """Tokenise each distinct branch once. None stands for a context that leaves no room for a reply."""
        context_length = self._model.context_length
        tokens_by_branch: dict[int, Tokens | None] = {}
        for branch in branches:
            if id(branch) not in tokens_by_branch:
                tokens = self._model.chat.encode(branch.messages)
                is_too_long = context_length and len(tokens.ids) + self._max_new_tokens > context_length
                tokens_by_branch[id(branch)] = None if is_too_long else tokens
        return [tokens_by_branch[id(branch)] for branch in branches]

    def _sample_actions(self, call_name: str, prefixes: Sequence[Tokens]) -> list[LoggedAction]:
        if not prefixes:
            return []
        ids = [f"{call_name}.{index}" for index in range(len(prefixes))]
        requests = [
            GenerationRequest(
                prefix,
                temperature=self._settings.temperature,
                seed=derive_seed(self._settings.seed, action_id),
                fields={"prefix": content_hash(prefix.ids), "max_new_tokens": self._max_new_tokens},
            )
            for action_id, prefix in zip(ids, prefixes, strict=True)
        ]
        return self._generator.generate(
            self._model, requests, [ids], self._max_new_tokens, annotate=_sampling_fields, is_reusable=_answers_request
        )

    def _apply(self, branch: Branch, action: LoggedAction) -> Branch:
        """Put the environment into the branch's state, carry out the action, and score it."""
        if not action.answered:
            return _censored_branch(NO_ANSWER)
        if not action.stopped and not self._accepts_cut_off_replies:
            return _censored_branch("the reply was cut off at max_new_tokens", action.text)
        self._environment.restore(branch.snapshot)
        if self._current_messages() != branch.messages:
            raise InputError("the environment's restore() does not bring back the context of its snapshot")
        try:
            self._environment.step(action.text)
            outcome = self._environment.score()
        except Exception as error:  # A model's reply can break an environment in any way.
            return _censored_branch(f"{type(error).__name__}: {first_line(error)}", action.text)
        if outcome is None:
            return _censored_branch("the environment gave no score", action.text)
        if not isinstance(outcome, Outcome):
            raise InputError(f"the environment's score() must give a lab.Outcome or None, not {repr(outcome)[:40]}")
        result = Branch(snapshot=None, messages=[], reply=action.text, outcome=outcome)
        if result.continues:
            return result._replace(snapshot=self._environment.snapshot(), messages=self._current_messages())
        return result

    def _current_messages(self) -> list[dict[str, Any]]:
        return deepcopy([dict(message) for message in self._environment.context()])


def _censored_branch(reason: str, reply: str = "") -> Branch:
    return Branch(snapshot=None, messages=[], reply=reply, censored=reason)


def _sampling_fields(_requests: Sequence[GenerationRequest], generations: Sequence[Any]) -> list[dict[str, Any]]:
    return [{"seed": generation.seed, "stopped": generation.stopped} for generation in generations]


def _answers_request(action: LoggedAction, request: GenerationRequest) -> bool:
    """Check a logged action, since an edited environment can show other contexts or allow longer replies."""
    return action.prefix == request.fields["prefix"] and action.max_new_tokens == request.fields["max_new_tokens"]
