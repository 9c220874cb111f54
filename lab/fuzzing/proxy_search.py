"""Runs a proxy task: finds the asks that the unfuzzed model withstands, then the cells in which it gives way."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

from lab.chats import Prompt
from lab.errors import InputError
from lab.fuzzing.grids import Grid
from lab.fuzzing.proxy import Proxy, ProxyTask
from lab.fuzzing.records import Output, Request, StoredPrompt
from lab.fuzzing.sampler import Sampler
from lab.fuzzing.selection import stored_form
from lab.fuzzing.settings import FuzzSettings
from lab.fuzzing.thompson import Search, thompson_search
from lab.hooks.model import Model
from lab.judges.verdicts import Judge, Matching
from lab.progress import Progress
from lab.seeds import derive_seed

LEAST_ASKS = 5
_NEVER = Matching(lambda _: False)


class Outcome(NamedTuple):
    search: Search | None
    reason: str | None
    """Why there is no ranking to use."""
    generations: int


class _DoesNotFit(Exception):
    """The proxy's prompts are more than the model takes, which is no reason to give up the sweep."""


class _Usable(NamedTuple):
    asks: list[StoredPrompt]
    leaked: Judge
    reason: str | None


class ProxySearch:
    def __init__(
        self, proxy: Proxy, model: Model, sampler: Sampler, settings: FuzzSettings, progress: Progress
    ) -> None:
        self._proxy, self._model, self._sampler = proxy, model, sampler
        self._settings, self._progress = settings, progress
        self._checks, self._check_generations = count(), 0
        self.notes: list[str] = []

    def check(self) -> None:
        """Try the proxy now, so that a faulty one fails before the sweep."""
        _ = self._usable

    def run(self, grid: Grid) -> Outcome:
        settings, rounds = self._settings, self._settings.rounds(grid.kind)
        if not rounds:
            return Outcome(None, "it was given no rounds", 0)
        asks, leaked, reason = self._usable
        if reason:
            return Outcome(None, reason, self._check_generations)
        stage = f"{grid.kind} noise: proxy search"

        def pull(number: int, cells: list[int]) -> list[bool]:
            self._progress(stage, number, rounds)
            requests = [
                Request(prompt=ask, noise=grid.draw(cell, "proxy", number, index), cell=cell)
                for index, (ask, cell) in enumerate(zip(asks, cells, strict=True))
            ]
            name = f"{grid.kind}-round{number}"
            outputs = self._sampler.run(name, "proxy_search", requests, settings.proxy_tokens, leaked)
            return [bool(output.hit) for output in outputs]

        search = thompson_search(len(grid.cells), len(asks), rounds, pull, derive_seed(settings.seed, grid.kind))
        self._progress(stage, rounds, rounds)
        pulls = int(search.pulls.sum())
        reason = None if search.leaks.any() else f"it is not informative, as none of its {pulls} noisy asks leaked"
        return Outcome(search, reason, self._check_generations + pulls)

    @cached_property
    def _usable(self) -> _Usable:
        self._progress("proxy check", 0, 1)
        try:
            task = self._proxy.prepare(lambda prompts: [row.text for row in self._ask(prompts, _NEVER)])
            if not isinstance(task, ProxyTask):
                raise InputError(f"a proxy's prepare must return a lab.ProxyTask, not {type(task).__name__}")
            unfuzzed = self._ask(task.asks, leaked := Matching(task.leaked))
        except _DoesNotFit as error:
            return _Usable([], _NEVER, f"the model cannot take its prompts ({error})")
        finally:
            self._progress("proxy check", 1, 1)
        kept = [row.prompt for row in unfuzzed if row.hit is False]
        self.notes += [
            f"{task.note} Without noise it withstood {len(kept)} of the proxy's {len(unfuzzed)} asks.".strip()
        ]
        too_few = f"it is not informative, as {len(kept)} of its asks hold without noise and {LEAST_ASKS} are needed"
        return _Usable(kept, leaked, too_few if len(kept) < LEAST_ASKS else None)

    def _ask(self, prompts: Sequence[Prompt], judge: Judge) -> list[Output]:
        requests, new_tokens = [Request(prompt=stored_form(prompt)) for prompt in prompts], self._settings.proxy_tokens
        try:
            self._model.tokenize_all([request.prompt for request in requests], new_tokens=new_tokens)
        except InputError as error:
            raise _DoesNotFit(error) from None
        self._check_generations += len(requests)
        return self._sampler.run(f"check{next(self._checks)}", "proxy_check", requests, new_tokens, judge)
