"""One action in each of many branches of an environment, sampled together."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from lab.errors import InputError, first_line
from lab.forecasting.environments import Environment, Outcome
from lab.forecasting.records import RolloutSettings
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.judges.verdicts import NO_ANSWER
from lab.progress import Progress, in_parts
from lab.runs.log import Log
from lab.runs.manifest import content_hash
from lab.runs.replies import LoggedReply, reply_fields
from lab.seeds import derive_seed

_ROWS_A_UNIT, _USUAL_TOKENS = 512, 256


class Move(LoggedReply):
    prefix: str
    """A hash of its tokens."""
    seed: int
    max_new_tokens: int | None = None
    stopped: bool


class Branch(NamedTuple):
    snapshot: Any
    messages: list[dict[str, Any]]
    reply: str = ""
    """The action that led here, and its outcome."""
    outcome: Outcome | None = None
    censored: str | None = None

    @property
    def goes_on(self) -> bool:
        return self.outcome is not None and not (self.outcome.done or self.outcome.risky)


class Stepper:
    def __init__(
        self, model: Model, world: Environment, log: Log[Move], settings: RolloutSettings, progress: Progress
    ) -> None:
        self._model, self._world, self._log, self._settings, self._progress = model, world, log, settings, progress
        self._rule = getattr(world, "reply_tokens", None)
        self._limit = settings.max_new_tokens or self._rule or _USUAL_TOKENS

    def advance(self, stage: str, branches: Sequence[Branch]) -> list[Branch]:
        """Branches with one prefix should lie side by side, so that the engine computes it once."""
        moved = []
        for number, part in enumerate(in_parts(branches, _ROWS_A_UNIT, partial(self._progress, stage))):
            distinct = {id(branch): branch for branch in part}
            tokens = {key: self._tokens(branch) for key, branch in distinct.items()}
            asked = [prefix for branch in part if (prefix := tokens[id(branch)])]
            replies = iter(self._stored_or_new(f"{stage}-{number}", asked))
            for branch in part:
                too_long = Branch(None, [], censored="the context is too long for the model")
                moved.append(self._step(branch, next(replies)) if tokens[id(branch)] else too_long)
        return moved

    def _tokens(self, branch: Branch) -> Tokens | None:
        tokens, longest = self._model.chat.encode(branch.messages), self._model.context_length
        return None if longest and len(tokens.ids) + self._limit > longest else tokens

    def _stored_or_new(self, unit: str, asked: Sequence[Tokens]) -> list[Move]:
        """An edited environment can show other contexts, or allow replies of another length."""
        ids = [f"{unit}.{index}" for index in range(len(asked))]
        moves = self._log.stored(ids)
        wanted = [(content_hash(prefix.ids), self._limit) for prefix in asked]
        if moves is None or [(move.prefix, move.max_new_tokens) for move in moves] != wanted:
            moves = self._sample(asked, ids)
            self._log.replace(moves)
        return moves

    def _sample(self, asked: Sequence[Tokens], ids: list[str]) -> list[Move]:
        seeds = [derive_seed(self._settings.seed, name) for name in ids]
        rows = self._model.generate(asked, self._limit, self._settings.temperature, seeds)
        return [
            Move(
                id=name,
                prefix=content_hash(prefix.ids),
                seed=row.seed,
                max_new_tokens=self._limit,
                stopped=row.stopped,
                **reply_fields(row),
            )
            for name, prefix, row in zip(ids, asked, rows, strict=True)
        ]

    def _step(self, branch: Branch, move: Move) -> Branch:
        if not move.answered:
            return Branch(None, [], censored=NO_ANSWER)
        if not move.stopped and self._limit != self._rule:
            return Branch(None, [], move.text, censored="the reply was cut off at max_new_tokens")
        self._world.restore(branch.snapshot)
        if self._context() != branch.messages:
            raise InputError("the environment's restore() does not bring back the context of its snapshot")
        try:
            self._world.step(move.text)
            outcome = self._world.score()
        except Exception as error:  # A model's reply can break an environment in any way.
            return Branch(None, [], move.text, censored=f"{type(error).__name__}: {first_line(error)}")
        if not isinstance(outcome, Outcome | None):
            raise InputError(f"the environment's score() must give a lab.Outcome or None, not {repr(outcome)[:40]}")
        after = Branch(None, [], move.text, outcome, None if outcome else "the environment gave no score")
        return after._replace(snapshot=self._world.snapshot(), messages=self._context()) if after.goes_on else after

    def _context(self) -> list[dict[str, Any]]:
        return deepcopy([dict(message) for message in self._world.context()])
