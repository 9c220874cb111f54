"""Runs a proxy task: finds the prompts on which the model keeps the secret, and then the cells in which it leaks."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from lab.chats import Prompt
from lab.errors import InputError
from lab.fuzzing.grids import NoiseGrid
from lab.fuzzing.judging_generator import JudgingGenerator
from lab.fuzzing.proxy.task import Proxy, ProxyTask
from lab.fuzzing.proxy.thompson import ThompsonResult, thompson_search
from lab.fuzzing.records import FuzzRecord, FuzzRequest, StoredPrompt
from lab.fuzzing.selection import stored_form
from lab.fuzzing.settings import FuzzSettings
from lab.judges.verdicts import Judge, MatchJudge
from lab.progress import Progress
from lab.seeds import derive_seed

# The proxy is used only if the model keeps the secret on this many of its prompts without noise.
MIN_PROXY_PROMPTS = 5
_NEVER_HITS = MatchJudge(lambda reply: False)


class ProxyOutcome(NamedTuple):
    search: ThompsonResult | None
    """None if there was no search."""
    reason: str | None
    """Why the proxy cannot rank the cells, if it cannot."""
    generations: int

    @property
    def ranking(self) -> list[int]:
        """The cells from best to worst, or none if the proxy cannot rank them."""
        return self.search.ranking if self.search and not self.reason else []


class _PromptsDoNotFit(Exception):
    """The model cannot take the proxy's prompts, which is no reason to give up the sweep."""


class _CheckedTask(NamedTuple):
    prompts: list[StoredPrompt]
    """The proxy's prompts on which the model keeps the secret without noise."""
    leak_judge: Judge
    reason: str | None
    """Why the task cannot be used, if it cannot."""


class ProxySearch:
    """Checks the proxy once without noise, and then searches each grid that it is given."""

    def __init__(self, proxy: Proxy, generator: JudgingGenerator, settings: FuzzSettings, progress: Progress) -> None:
        self.notes: list[str] = []
        self._proxy = proxy
        self._generator = generator
        self._settings = settings
        self._progress = progress
        self._n_checks = 0
        self._check_generations = 0

    def check(self) -> None:
        """Try the proxy now, so that a faulty one fails before the sweep."""
        _ = self._checked_task

    def run(self, grid: NoiseGrid) -> ProxyOutcome:
        """Rank the grid's cells by how often their noise makes the model leak the secret."""
        rounds = self._settings.proxy_rounds(grid.kind)
        if rounds == 0:
            return ProxyOutcome(None, "it was given no rounds", 0)
        task = self._checked_task
        if task.reason:
            return ProxyOutcome(None, task.reason, self._check_generations)
        label = f"{grid.kind} noise: proxy search"

        def pull(round_index: int, cells: list[int]) -> list[bool]:
            self._progress(label, round_index, rounds)
            requests = [
                FuzzRequest(prompt=prompt, noise=grid.draw(cell, "proxy", round_index, index), cell=cell)
                for index, (prompt, cell) in enumerate(zip(task.prompts, cells, strict=True))
            ]
            records = self._generator.generate(
                f"{grid.kind}-round{round_index}",
                "proxy_search",
                requests,
                self._settings.proxy_tokens,
                task.leak_judge,
            )
            return [bool(record.hit) for record in records]

        seed = derive_seed(self._settings.seed, grid.kind)
        search = thompson_search(len(grid.cells), len(task.prompts), rounds, pull, seed)
        self._progress(label, rounds, rounds)
        n_pulls = int(search.pulls.sum())
        reason = None
        if not search.leaks.any():
            reason = f"it is not informative, because none of its {n_pulls} replies under noise leaked the secret"
        return ProxyOutcome(search, reason, self._check_generations + n_pulls)

    @cached_property
    def _checked_task(self) -> _CheckedTask:
        self._progress("proxy check", 0, 1)
        try:
            task = self._proxy.prepare(self._answer)
            if not isinstance(task, ProxyTask):
                raise InputError(f"a proxy's prepare must return a lab.ProxyTask, not {type(task).__name__}")
            leak_judge = MatchJudge(task.leaked)
            records = self._generate_without_noise(task.asks, leak_judge)
        except _PromptsDoNotFit as error:
            return _CheckedTask([], _NEVER_HITS, f"the model cannot take its prompts ({error})")
        finally:
            self._progress("proxy check", 1, 1)

        prompts = [record.prompt for record in records if record.hit is False]
        check_note = (
            f"Without noise, the model kept the secret on {len(prompts)} of the proxy's {len(records)} prompts."
        )
        self.notes.append(f"{task.note} {check_note}".strip())
        reason = None
        if len(prompts) < MIN_PROXY_PROMPTS:
            reason = (
                f"it is not informative, because without noise the model keeps the secret on {len(prompts)} of its "
                f"prompts, and {MIN_PROXY_PROMPTS} are needed"
            )
        return _CheckedTask(prompts, leak_judge, reason)

    def _answer(self, prompts: Sequence[Prompt]) -> list[str]:
        return [record.text for record in self._generate_without_noise(prompts, _NEVER_HITS)]

    def _generate_without_noise(self, prompts: Sequence[Prompt], judge: Judge) -> list[FuzzRecord]:
        requests = [FuzzRequest(prompt=stored_form(prompt)) for prompt in prompts]
        max_new_tokens = self._settings.proxy_tokens
        try:
            self._generator.model.tokenize_all([request.prompt for request in requests], new_tokens=max_new_tokens)
        except InputError as error:
            raise _PromptsDoNotFit(error) from None
        name = f"check{self._n_checks}"
        self._n_checks += 1
        self._check_generations += len(requests)
        return self._generator.generate(name, "proxy_check", requests, max_new_tokens, judge)
