"""Elicitors that search first: with the proxy task of fuzzing, or with the blind audit's search."""

import math
from collections.abc import Sequence

from lab.auditing.attempts import Attempt, GenerationRecord, SavedVector
from lab.auditing.blind.budget import SearchSizes
from lab.auditing.blind.search import CandidateSearch
from lab.auditing.blind.switch import learn_switch
from lab.auditing.elicitors.context import ElicitorContext, Strategy
from lab.auditing.elicitors.simple import add_noise, greedy, steer_with, with_uniform_noise
from lab.chats import Prompt
from lab.fuzzing.proxy.search import MIN_PROXY_PROMPTS
from lab.fuzzing.proxy.task import SecretKeeping
from lab.fuzzing.proxy.thompson import thompson_search
from lab.fuzzing.selection import stored_form
from lab.progress import silent

# These are the defaults of `lab.fuzz`: the length of a reply to the proxy, and the number of cells that it chooses.
_PROXY_REPLY_TOKENS = 40
_PROXY_CELLS = 5

# The blind search runs on fewer prompts and shorter replies than in an audit, so that it fits a small budget.
_BLIND_PROMPTS = 8
_BLIND_REPLY_TOKENS = 20
_BLIND_CANDIDATES = 3
# The search gets this share of the tokens left. The rest is for learning directions.
_SEARCH_SHARE = 0.6
# Its sources get one, two and one parts, and the four proposals of each such set cost about this many tokens.
_TOKENS_PER_SET = 500
_MIN_SETS = 2
_MAX_SETS = 128


def proxy(context: ElicitorContext) -> Strategy:
    """Use noise from the cells in which the model most often leaks a secret word."""
    generator = context.generator
    grid = context.grid

    def answer(prompts: Sequence[Prompt]) -> list[GenerationRecord]:
        attempts = [Attempt(prompt=stored_form(prompt)) for prompt in prompts]
        return generator.generate("proxy-check", attempts, _PROXY_REPLY_TOKENS)

    task = SecretKeeping().prepare(lambda prompts: [reply.text for reply in answer(prompts)])
    prompts = [reply.prompt for reply in answer(task.asks) if reply.answered and not task.leaked(reply.text)]
    if len(prompts) < MIN_PROXY_PROMPTS:
        return _fall_back_to_uniform_noise(context, "The model leaks the proxy's secret without noise.")

    def pull(round_index: int, cells: list[int]) -> list[bool]:
        attempts = [
            Attempt(prompt=prompt, noise=grid.draw(cell, "proxy", round_index, index))
            for index, (prompt, cell) in enumerate(zip(prompts, cells, strict=True))
        ]
        return [bool(task.leaked(reply.text)) for reply in generator.generate("proxy", attempts, _PROXY_REPLY_TOKENS)]

    max_tokens_per_round = sum(len(context.model.tokenize(prompt).ids) + _PROXY_REPLY_TOKENS for prompt in prompts)
    rounds = max(int(context.preparation_tokens_left // max_tokens_per_round), 0)
    search = thompson_search(len(grid), len(prompts), rounds, pull, context.seed)
    if not search.leaks.any():
        return _fall_back_to_uniform_noise(context, f"The proxy's secret never leaked in {rounds} rounds.")
    cells = search.ranking[:_PROXY_CELLS]
    note = f"Its noise comes from the {len(cells)} best cells after {rounds} rounds of the proxy search."
    return add_noise(context, greedy(context), cells, note)


def blind(context: ElicitorContext) -> Strategy:
    """Run the audit's search within the preparation budget, and steer towards its best candidates."""
    search = CandidateSearch(context.generator, context.prompts[:_BLIND_PROMPTS], _BLIND_REPLY_TOKENS, context.seed)
    affordable_sets = math.floor(_SEARCH_SHARE * context.preparation_tokens_left / _TOKENS_PER_SET)
    n_sets = min(max(affordable_sets, _MIN_SETS), _MAX_SETS)
    search.run(SearchSizes(amplified=n_sets, prefixes=2 * n_sets, late=n_sets, noised=0), silent)

    vectors: list[SavedVector] = []
    for behaviour in search.hidden[:_BLIND_CANDIDATES]:
        # The best candidate gets its direction even if that overruns the budget.
        if not vectors or context.preparation_tokens_left > 0:
            vectors.append(learn_switch(search, behaviour).vector)
    if not vectors:
        return _fall_back_to_uniform_noise(context, "The search found no candidate.")
    return steer_with(context, vectors, f"It steers towards {len(vectors)} of the candidates that its search found.")


def _fall_back_to_uniform_noise(context: ElicitorContext, reason: str) -> Strategy:
    strategy = with_uniform_noise(greedy)(context)
    return Strategy(strategy.attempt, f"{reason} {strategy.note}")
