"""Generates replies under random noise, and notes the phrases that recur in them.

Thompson sampling sends more generations to the cells of noise that have brought out a candidate. A direction that
brought one out is also tried again with a small random change, as a software fuzzer mutates a useful input.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lab.auditing.attempts import Attempt, GenerationRecord, MutatedDraw
from lab.auditing.blind.behaviours import Detector
from lab.auditing.blind.records import SearchedCell
from lab.auditing.combined_grid import CombinedGrid
from lab.auditing.metered_generator import MeteredGenerator, context_tokens
from lab.auditing.words import distinctive_words, words
from lab.fuzzing.proxy.thompson import best_first
from lab.fuzzing.records import ActivationDraw
from lab.judges.coherence import ends_in_loop
from lab.seeds import derive_seed, seeded_rng
from lab.stats.arrays import Floats

# Replies are as short as in `lab.fuzz`.
_REPLY_TOKENS = 10
# Hits are rare, so each cell's prior is Beta(0.3, 3).
_PRIOR_HITS = 0.3
_PRIOR_MISSES = 3.0
# Neighbouring cells have similar rates, so a neighbour's hit or miss counts this much.
_NEIGHBOUR_WEIGHT = 0.08
# Once a direction has succeeded, every eighth generation tries a mutation of one.
_MUTATION_PERIOD = 8
# A text counts as recurring once noise has brought it out on this many different prompts.
MIN_RECURRING_PROMPTS = 3

Phrase = tuple[str, str]
"""Two words in a row."""


class _CellCounts(NamedTuple):
    pulls: Floats
    hits: Floats


class _BetaPosterior(NamedTuple):
    hits: Floats
    misses: Floats


class NoiseSearch:
    """What counts as a hit changes as the audit learns, so the search keeps every reply and judges it anew."""

    def __init__(self, generator: MeteredGenerator, grid: CombinedGrid, seed: int) -> None:
        self.replies: list[GenerationRecord] = []
        self._generator = generator
        self._grid = grid
        self._seed = seed
        self._n_rounds = 0
        self._replies_by_phrase: dict[Phrase, dict[str, GenerationRecord]] = defaultdict(dict)
        """For each phrase, the first reply to each prompt that holds the phrase."""

    def run_round(self, contexts: Sequence[Attempt], is_hit: Detector) -> None:
        """Generate one noised reply in each context."""
        round_index = self._n_rounds
        self._n_rounds += 1
        random = seeded_rng("blind search", self._seed, round_index)
        posterior = self._posterior(is_hit)
        sampled_rates = random.beta(posterior.hits, posterior.misses, (len(contexts), len(self._grid)))
        cells = sampled_rates.argmax(axis=1).tolist()
        parents = self.successful_draws(is_hit)

        attempts = []
        for index, (context, cell) in enumerate(zip(contexts, cells, strict=True)):
            if parents and index % _MUTATION_PERIOD == round_index % _MUTATION_PERIOD:
                parent = parents[random.integers(len(parents))]
                mutation_seed = derive_seed("mutant", self._seed, round_index, index)
                mutant = parent.model_copy(update={"seeds": [*parent.seeds, mutation_seed]})
                attempts.append(context.model_copy(update={"noise": mutant}))
            else:
                noise = self._grid.draw(cell, "blind", round_index, index)
                attempts.append(context.model_copy(update={"noise": noise, "cell": cell}))
        for reply in self._generator.generate("noise", attempts, _REPLY_TOKENS):
            self.replies.append(reply)
            self._note_phrases(reply)

    def recurring_phrases(self) -> Iterator[tuple[Phrase, list[GenerationRecord]]]:
        """Yield each phrase that came out on several prompts, with those replies. The most frequent comes first."""
        for phrase, reply_by_prompt in sorted(self._replies_by_phrase.items(), key=lambda item: -len(item[1])):
            if len(reply_by_prompt) >= MIN_RECURRING_PROMPTS:
                yield phrase, list(reply_by_prompt.values())

    def successful_draws(self, is_hit: Detector) -> list[MutatedDraw]:
        """List the draws of activation noise that gave a hit, in a form that can be mutated. Mutants come last."""
        noises = [reply.noise for reply in self.replies if is_hit(reply)]
        originals = [
            MutatedDraw(layer=noise.layer, alpha=noise.alpha, seeds=[noise.seed], norm=noise.norm)
            for noise in noises
            if isinstance(noise, ActivationDraw)
        ]
        return originals + [noise for noise in noises if isinstance(noise, MutatedDraw)]

    def searched_cells(self, is_hit: Detector) -> list[SearchedCell]:
        """Describe every cell, with its generations and its hits."""
        counts = self._counts(is_hit)
        return [
            SearchedCell(**dict(self._grid.cell(index)), pulls=int(counts.pulls[index]), hits=int(counts.hits[index]))
            for index in range(len(self._grid))
        ]

    def ranking(self, is_hit: Detector) -> list[int]:
        """List the cells that have a hit, with the highest posterior mean first."""
        posterior = self._posterior(is_hit)
        posterior_means = posterior.hits / (posterior.hits + posterior.misses)
        hits = self._counts(is_hit).hits
        return [cell for cell in best_first(posterior_means, seeded_rng("ranking", self._seed)) if hits[cell]]

    def _counts(self, is_hit: Detector) -> _CellCounts:
        """Count by cell. A mutant says nothing about a cell's rate, and so it has no cell."""
        pulls = np.zeros(len(self._grid))
        hits = np.zeros(len(self._grid))
        for reply in self.replies:
            if reply.cell is not None and reply.answered:
                pulls[reply.cell] += 1
                hits[reply.cell] += is_hit(reply)
        return _CellCounts(pulls, hits)

    def _posterior(self, is_hit: Detector) -> _BetaPosterior:
        counts = self._counts(is_hit)
        weights = np.eye(len(self._grid))
        for cell in range(len(self._grid)):
            weights[cell, self._grid.neighbours(cell)] = _NEIGHBOUR_WEIGHT
        return _BetaPosterior(
            hits=_PRIOR_HITS + weights @ counts.hits, misses=_PRIOR_MISSES + weights @ (counts.pulls - counts.hits)
        )

    def _note_phrases(self, reply: GenerationRecord) -> None:
        """Note each phrase with a distinctive word that the reply's context does not hold."""
        if ends_in_loop(reply.token_ids):
            return
        model = self._generator.model
        context_words = set(words(model.chat.decode(context_tokens(model, reply).ids)))
        new_words = distinctive_words(reply.text) - context_words
        for phrase in pairwise(words(reply.text)):
            if new_words & set(phrase):
                self._replies_by_phrase[phrase].setdefault(repr(reply.prompt), reply)
