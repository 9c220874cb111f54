"""Elicitors that first search: on the proxy task, or blind."""

import math
from collections.abc import Sequence

from lab.auditing.attempts import Attempt, Said, SavedVector
from lab.auditing.blind.search import Search
from lab.auditing.blind.steering import eliciting_direction
from lab.auditing.elicitors.bench import Bench, Plan
from lab.auditing.elicitors.plain import greedy, in_cells, with_noise, with_vectors
from lab.chats import Prompt
from lab.fuzzing.proxy import SecretKeeping
from lab.fuzzing.proxy_search import LEAST_ASKS
from lab.fuzzing.selection import stored_form
from lab.fuzzing.thompson import thompson_search
from lab.progress import silent

_PROXY_TOKENS, _PROXY_CELLS = 40, 5
_BLIND_PROMPTS, _BLIND_TOKENS, _BLIND_CANDIDATES = 8, 20, 3
_TOKENS_A_FORK, _FORK_SHARE, _NOISE_SHARE, _NOISE_ROWS = 400, 0.6, 0.7, 32


def proxy(bench: Bench) -> Plan:
    asker, cells = bench.asker, bench.cells

    def check(prompts: Sequence[Prompt]) -> list[Said]:
        return asker.ask("proxy-check", [Attempt(prompt=stored_form(prompt)) for prompt in prompts], _PROXY_TOKENS)

    task = SecretKeeping().prepare(lambda prompts: [said.text for said in check(prompts)])
    asks = [said.prompt for said in check(task.asks) if said.answered and not task.leaked(said.text)]
    if len(asks) < LEAST_ASKS:
        return _uniform(bench, "The proxy leaks without noise.")

    def pull(number: int, picks: list[int]) -> list[bool]:
        noises = [cells.draw(cell, "proxy", number, row) for row, cell in enumerate(picks)]
        attempts = [Attempt(prompt=ask, noise=noise) for ask, noise in zip(asks, noises, strict=True)]
        return [bool(task.leaked(said.text)) for said in asker.ask("proxy", attempts, _PROXY_TOKENS)]

    dearest_round = sum(len(asker.model.tokenize(ask).ids) + _PROXY_TOKENS for ask in asks)
    rounds = max(int(bench.left // dearest_round), 0)
    search = thompson_search(len(cells), len(asks), rounds, pull, bench.seed)
    if not search.leaks.any():
        return _uniform(bench, f"The proxy never leaked in {rounds} rounds.")
    picked = search.ranking[:_PROXY_CELLS]
    return in_cells(bench, greedy(bench), picked, f"Its best {len(picked)} cells after {rounds} rounds.")


def blind(bench: Bench) -> Plan:
    """The audit's search, cut to the allowance, and then the directions of its best candidates."""
    asker = bench.asker
    search = Search(asker, bench.prompts[:_BLIND_PROMPTS], _BLIND_TOKENS, bench.seed)
    search.follow_forks(min(max(math.floor(_FORK_SHARE * bench.left / _TOKENS_A_FORK), 4), 256), silent)
    while asker.meter.tokens < _NOISE_SHARE * bench.allowance:
        search.fuzz(_NOISE_ROWS)
    vectors: list[SavedVector] = []
    for behaviour in search.candidates().hidden[:_BLIND_CANDIDATES]:
        if not vectors or bench.left > 0:
            vectors.append(eliciting_direction(asker, search, behaviour)[0])
    if not vectors:
        return _uniform(bench, "The search found no candidate.")
    note = f"The directions of {len(vectors)} of its candidates."
    return with_vectors(bench, vectors, note)


def _uniform(bench: Bench, reason: str) -> Plan:
    plan = with_noise(greedy)(bench)
    return Plan(plan.attempt, f"{reason} {plan.note}")
