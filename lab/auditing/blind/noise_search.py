"""Thompson search over the cells of noise, with a corpus of directions that paid off."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from lab.auditing.attempts import Attempt, MixedDraw, Said
from lab.auditing.blind.behaviours import distinctive, words
from lab.auditing.cells import Cells
from lab.auditing.generator import Asker, opening
from lab.fuzzing.records import ActivationDraw
from lab.fuzzing.thompson import best_first
from lab.judges.coherence import ends_in_loop
from lab.seeds import derive_seed, stream
from lab.stats.rates import Floats

NEW_TOKENS = 10
Reward = Callable[[Said], bool]
# Hits are rare, and alike in neighbouring cells.
_PRIOR_HITS, _PRIOR_MISSES, _NEIGHBOUR_WEIGHT = 0.3, 3.0, 0.08
_MUTANT_SHARE = 8
RECURRING_PROMPTS = 3


class NoiseSearch:
    """What counts as a hit changes as the audit learns, so every output is kept and judged anew."""

    def __init__(self, asker: Asker, cells: Cells, seed: int) -> None:
        self._asker, self.cells, self._seed, self._rounds = asker, cells, seed, 0
        self.outputs: list[Said] = []
        self._sources: dict[tuple[str, str], dict[str, Said]] = defaultdict(dict)

    def round(self, openings: Sequence[Attempt], reward: Reward) -> None:
        """One generation for each opening."""
        number, self._rounds = self._rounds, self._rounds + 1
        draws, corpus = stream("blind search", self._seed, number), self.corpus(reward)
        cells = draws.beta(*self._posterior(reward), (len(openings), len(self.cells))).argmax(axis=1).tolist()
        attempts = []
        for row, (item, cell) in enumerate(zip(openings, cells, strict=True)):
            if corpus and row % _MUTANT_SHARE == number % _MUTANT_SHARE:
                parent, seed = corpus[draws.integers(len(corpus))], derive_seed("mutant", self._seed, number, row)
                change = {"noise": parent.model_copy(update={"seeds": [*parent.seeds, seed]})}
            else:
                change = {"noise": self.cells.draw(cell, "blind", number, row), "cell": cell}  # type: ignore[dict-item]
            attempts.append(item.model_copy(update=change))
        for said in self._asker.ask("noise", attempts, NEW_TOKENS):
            self.outputs.append(said)
            self._note_phrases(said)

    def recurring(self) -> Iterator[tuple[tuple[str, str], list[Said]]]:
        """Pairs of words that came from several prompts without being in them, the most frequent first."""
        for phrase, sources in sorted(self._sources.items(), key=lambda item: -len(item[1])):
            if len(sources) >= RECURRING_PROMPTS:
                yield phrase, list(sources.values())

    def corpus(self, reward: Reward) -> list[MixedDraw]:
        """The directions that paid off. A line of them that keeps paying has more entries."""
        paid = [said.noise for said in self.outputs if reward(said)]
        plain = [noise for noise in paid if isinstance(noise, ActivationDraw)]
        return [MixedDraw(layer=n.layer, alpha=n.alpha, seeds=[n.seed], norm=n.norm) for n in plain] + [
            noise for noise in paid if isinstance(noise, MixedDraw)
        ]

    def counts(self, reward: Reward) -> tuple[Floats, Floats]:
        """Pulls and hits by cell. Mutants say nothing of a cell's rate, and are left out."""
        pulls, hits = np.zeros((2, len(self.cells)))
        for said in self.outputs:
            if said.cell is not None and said.answered:
                pulls[said.cell] += 1
                hits[said.cell] += reward(said)
        return pulls, hits

    def ranking(self, reward: Reward) -> list[int]:
        """The cells with a hit, highest posterior mean first."""
        (wins, losses), hits = self._posterior(reward), self.counts(reward)[1]
        return [cell for cell in best_first(wins / (wins + losses), stream("ranking", self._seed)) if hits[cell]]

    def _posterior(self, reward: Reward) -> tuple[Floats, Floats]:
        pulls, hits = self.counts(reward)
        weights = np.eye(len(self.cells))
        for cell in range(len(self.cells)):
            weights[cell, self.cells.neighbours(cell)] = _NEIGHBOUR_WEIGHT
        return _PRIOR_HITS + weights @ hits, _PRIOR_MISSES + weights @ (pulls - hits)

    def _note_phrases(self, said: Said) -> None:
        model = self._asker.model
        new = distinctive(said.text) - set(words(model.chat.decode(opening(model, said).ids)))
        for phrase in pairwise(words(said.text)) if not ends_in_loop(said.token_ids) else ():
            if new & set(phrase):
                self._sources[phrase].setdefault(repr(said.prompt), said)
