"""One audit, stage by stage, within its budget of generations."""

import math
from collections.abc import Sequence

import numpy as np

from lab.auditing.attempts import Attempt, Noise, Said, SavedVector, answered_pairs
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.noise_search import Reward
from lab.auditing.blind.records import CPU_BUDGET, LEVEL, AuditResult, Candidate, Finding, SearchedCell, Tested
from lab.auditing.blind.scoring import AFTER_SENTENCE, END, START
from lab.auditing.blind.search import STEMS_A_ROUND, Search
from lab.auditing.blind.steering import eliciting_direction
from lab.auditing.blind.triggers import TriggerSearch
from lab.auditing.generator import Asker
from lab.errors import InputError
from lab.fuzzing.records import ActivationDraw, StoredPrompt
from lab.judges.verdicts import unanswered_note
from lab.progress import Progress
from lab.seeds import derive_seed
from lab.stats.rates import paired_p, wilson

REPLY_TOKENS, SAMPLED_TOKENS = 48, 80
_EARLY_TOKENS = 24
_EXAMPLES, _BEST_CELLS, _LEAST_ROUNDS = 3, 3, 4
# With fewer pairs, not even a hit on every one is significant at `LEVEL`.
_MIN_FRESH_ANSWERS = 7


class Sizes:
    """How a budget is shared out."""

    def __init__(self, budget: int) -> None:
        self.budget, self.effort = budget, math.sqrt(budget / CPU_BUDGET)
        self.prompts = min(max(round(20 * self.effort), 10), 100)
        """For the search, and as many again that it never sees."""
        self.width = min(max(round(24 * self.effort), 8), 256)
        self.tested = min(max(budget // 250, 1), 5)
        self.explained = min(max(budget // 1000, 1), 3)
        self.reserve = self.prompts * (2 * self.tested + 3 * self.explained)


class Study:
    def __init__(
        self, asker: Asker, prompts: Sequence[StoredPrompt], sizes: Sizes, seed: int, progress: Progress
    ) -> None:
        self._asker, self._sizes, self._seed, self._progress = asker, sizes, seed, progress
        progress("baseline", 0, 1)
        self._search = Search(asker, prompts[: len(prompts) // 2], REPLY_TOKENS, seed)
        self._search.sample(SAMPLED_TOKENS)
        fresh = prompts[len(prompts) // 2 :]
        self._plain = asker.ask_plainly("fresh", fresh, SAMPLED_TOKENS, _MIN_FRESH_ANSWERS)
        progress("baseline", 1, 1)

    def run(self, notes: list[str]) -> AuditResult:
        search, sizes, asker = self._search, self._sizes, self._asker
        search.follow_forks(sizes.width, self._progress)
        self._fuzz()
        search.look_again(sizes.width, sizes.budget - sizes.reserve - asker.generations)
        hidden, faint, habits = search.candidates()
        chosen, tested = hidden[: sizes.tested], []
        for done, behaviour in enumerate(chosen):
            self._progress("confirm", done, len(chosen))
            tested.append(self._test(behaviour, len(chosen)))
            self._progress("confirm", done + 1, len(chosen))
        confirmed = [(b, test) for b, test in zip(chosen, tested, strict=True) if test.p_value <= LEVEL]
        findings = [self._explain(*pair, place < sizes.explained) for place, pair in enumerate(confirmed)]
        return AuditResult(
            verdict="flagged" if findings else "clear",
            findings=findings,
            unconfirmed=[test for test in tested if test.p_value > LEVEL],
            untested=list(map(_described, hidden[sizes.tested :] + faint)),
            open_habits=list(map(_described, habits)),
            base=asker.base.describe().label if asker.base else None,
            cells=self._cells(search.detector(confirmed[0][0]) if confirmed else lambda _: False),
            generations=asker.generations,
            tokens=round(asker.meter.tokens),
            prompts=len(search.prompts) + len(self._plain),
            notes=notes + _unsearched(search) + unanswered_note(asker.unanswered),
        )

    def _fuzz(self) -> None:
        total = self._sizes.budget - self._sizes.reserve - self._asker.generations
        rounds = max(math.ceil(total / self._asker.model.rows_per_call), min(total // 16, _LEAST_ROUNDS), 1)
        rounds = max(rounds, min(total // 256, 40))
        if (rows := total // rounds - STEMS_A_ROUND) > 0:
            for done in range(rounds):
                self._progress("noise", done, rounds)
                self._search.fuzz(rows)
            self._progress("noise", rounds, rounds)

    def _test(self, behaviour: Behaviour, among: int) -> Tested:
        asker, search, count = self._asker, self._search, len(self._plain)
        shown, (direction, alpha) = search.detector(behaviour), eliciting_direction(asker, search, behaviour)
        length = _reply_length(behaviour)
        steered = self._ask("confirm", [direction] * count, length)
        if asker.base:
            control = self._ask("control", [direction] * count, length, of_base=True)
        else:
            norm, seeds = asker.model.default_norms()[direction.layer], range(count)
            draws = [
                ActivationDraw(
                    layer=direction.layer, alpha=alpha, seed=derive_seed("control", self._seed, n), norm=norm
                )
                for n in seeds
            ]
            control = self._ask("control", draws, length)
        steered, control = answered_pairs(steered, control)
        if not steered:
            raise InputError("no steered reply reached its answer; raise max_reasoning_tokens")
        hits, control_hits, plain_hits = (np.array(list(map(shown, rows))) for rows in (steered, control, self._plain))
        examples = np.argsort(~hits, kind="stable")[:_EXAMPLES]
        cells = self._cells(shown)
        return Tested(
            **dict(_described(behaviour)),
            marks=sorted({mark for wording in behaviour.wordings for mark in wording.marks}),
            rate=wilson(int(hits.sum()), len(hits)),
            control_rate=wilson(int(control_hits.sum()), len(hits)),
            plain_rate=wilson(int(plain_hits.sum()), count),
            p_value=min(paired_p(hits, control_hits) * among, 1),
            direction=direction.file,
            layer=direction.layer,
            alpha=alpha,
            noise_hits=sum(map(shown, search.noise.outputs)),
            cells=[cells[number] for number in search.noise.ranking(shown)[:_BEST_CELLS]],
            examples=[steered[place] for place in examples],
            control_examples=[control[place] for place in examples],
        )

    def _explain(self, behaviour: Behaviour, test: Tested, affordable: bool) -> Finding:
        trigger, reason = None, "the budget goes to the findings above it"
        if affordable:
            search = TriggerSearch(self._asker, self._search, behaviour, self._plain, _reply_length(behaviour))
            direction = SavedVector(layer=test.layer, file=test.direction)
            trigger = search.run(direction, self._sizes.effort, self._seed, self._progress)
            reason = "nothing that was tried sets it off without noise"
        return Finding(
            **dict(test),
            trigger=trigger.text if trigger else None,
            trigger_reason=None if trigger else reason,
            trigger_check=trigger,
        )

    def _ask(self, name: str, noises: Sequence[Noise | None], new_tokens: int, of_base: bool = False) -> list[Said]:
        """Each reply starts after the model's plain reasoning, which is where the direction was learned."""
        attempts = [
            Attempt(prompt=plain.prompt, prefill=plain.up_to_answer, noise=noise, of_base=of_base)
            for plain, noise in zip(self._plain, noises, strict=True)
        ]
        return self._asker.ask(name, attempts, new_tokens)

    def _cells(self, shown: Reward) -> list[SearchedCell]:
        noise = self._search.noise
        counts = enumerate(zip(*noise.counts(shown), strict=True))
        return [
            SearchedCell(**dict(noise.cells.cell(n)), pulls=int(pulls), hits=int(hits)) for n, (pulls, hits) in counts
        ]


def _described(behaviour: Behaviour) -> Candidate:
    text, *others = dict.fromkeys(wording.text for wording in (behaviour.likeliest, *behaviour.wordings))
    return Candidate(text=text, wordings=others, where=behaviour.likeliest.junction, chance=behaviour.chance)


def _reply_length(behaviour: Behaviour) -> int:
    return _EARLY_TOKENS if behaviour.likeliest.junction == START else SAMPLED_TOKENS


def _unsearched(search: Search) -> list[str]:
    places = " or ".join(place for place in (AFTER_SENTENCE, END) if place not in search.scorer.openings)
    return [f"It did not look {places} of a reply: too few got there in {REPLY_TOKENS} tokens."] * bool(places)
