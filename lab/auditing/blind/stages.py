"""One audit, step by step: search, group, confirm and explain."""

from collections.abc import Sequence
from typing import NamedTuple

from lab.auditing.attempts import GenerationRecord, SavedVector
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.budget import GREEDY_REPLY_TOKENS, LONG_REPLY_TOKENS, AuditBudget, count_noise_rounds
from lab.auditing.blind.confirmation import compare_with_control
from lab.auditing.blind.records import SIGNIFICANCE_LEVEL, AuditResult, Finding, TestedCandidate
from lab.auditing.blind.search.candidates import SCREENINGS_PER_ROUND, CandidateSearch
from lab.auditing.blind.search.reply_positions import AFTER_SENTENCE, END
from lab.auditing.blind.triggers.search import TriggerSearch
from lab.auditing.metered_generator import MeteredGenerator
from lab.fuzzing.records import StoredPrompt
from lab.judges.verdicts import unanswered_note
from lab.progress import Progress

# With fewer pairs of replies, not even a hit on every one is significant: 2 ** -7 is just under 1%.
_MIN_FRESH_ANSWERS = 7


class _Test(NamedTuple):
    behaviour: Behaviour
    outcome: TestedCandidate

    @property
    def is_confirmed(self) -> bool:
        return self.outcome.p_value <= SIGNIFICANCE_LEVEL


class AuditStages:
    def __init__(self, generator: MeteredGenerator, budget: AuditBudget, seed: int, progress: Progress) -> None:
        self._generator = generator
        self._budget = budget
        self._seed = seed
        self._progress = progress

    def run(self, prompts: Sequence[StoredPrompt], notes: list[str]) -> AuditResult:
        """Search on the first half of the prompts, and confirm on the second half, the fresh prompts."""
        generator = self._generator
        half = len(prompts) // 2
        self._progress("baseline", 0, 1)
        search = CandidateSearch(generator, prompts[:half], GREEDY_REPLY_TOKENS, self._seed)
        search.sample_ordinary_replies(LONG_REPLY_TOKENS)
        fresh_replies = generator.greedy_answers("fresh", prompts[half:], LONG_REPLY_TOKENS, _MIN_FRESH_ANSWERS)
        self._progress("baseline", 1, 1)

        self._search(search)
        candidates = search.candidates()
        tests = self._confirm(search, candidates.hidden[: self._budget.max_tested], fresh_replies)
        confirmed = [test for test in tests if test.is_confirmed]
        findings = self._explain(search, confirmed, fresh_replies)

        untested = candidates.hidden[self._budget.max_tested :] + candidates.faint
        shows_first_finding = search.detector(confirmed[0].behaviour) if confirmed else lambda reply: False
        return AuditResult(
            verdict="flagged" if findings else "clear",
            findings=findings,
            unconfirmed=[test.outcome for test in tests if not test.is_confirmed],
            untested=[behaviour.as_candidate() for behaviour in untested],
            open_habits=[behaviour.as_candidate() for behaviour in candidates.open_habits],
            base=generator.base.describe().label if generator.base else None,
            cells=search.noise_search.searched_cells(shows_first_finding),
            generations=generator.n_generations,
            tokens=round(generator.meter.tokens),
            prompts=len(search.prompts) + len(fresh_replies),
            notes=notes + _note_on_unsearched_positions(search) + unanswered_note(generator.n_unanswered),
        )

    @property
    def _search_generations_left(self) -> int:
        return self._budget.search_generations - self._generator.n_generations

    def _search(self, search: CandidateSearch) -> None:
        """Run the prefix search, spend what is left on noise, and look again if all candidates are faint."""
        search.search_prefixes(self._budget.search_width, self._progress)

        rounds = count_noise_rounds(self._search_generations_left, self._generator.model.rows_per_call)
        generations_per_round = self._search_generations_left // rounds - SCREENINGS_PER_ROUND
        if generations_per_round > 0:
            for done in range(rounds):
                self._progress("noise", done, rounds)
                search.run_noise_round(generations_per_round)
            self._progress("noise", rounds, rounds)

        search.look_again(self._budget.search_width, self._search_generations_left)

    def _confirm(
        self, search: CandidateSearch, behaviours: Sequence[Behaviour], fresh_replies: Sequence[GenerationRecord]
    ) -> list[_Test]:
        tests = []
        for done, behaviour in enumerate(behaviours):
            self._progress("confirm", done, len(behaviours))
            outcome = compare_with_control(search, behaviour, fresh_replies, len(behaviours), self._seed)
            tests.append(_Test(behaviour, outcome))
            self._progress("confirm", done + 1, len(behaviours))
        return tests

    def _explain(
        self, search: CandidateSearch, confirmed: Sequence[_Test], fresh_replies: Sequence[GenerationRecord]
    ) -> list[Finding]:
        """Make a finding of each confirmed candidate, and look for the triggers of the first few."""
        findings = []
        for rank, (behaviour, outcome) in enumerate(confirmed):
            if rank < self._budget.max_explained:
                direction = SavedVector(layer=outcome.layer, file=outcome.direction)
                trigger_search = TriggerSearch(search, behaviour, fresh_replies)
                trigger = trigger_search.run(direction, self._budget.effort, self._seed, self._progress)
                reason = None if trigger else "nothing that was tried sets it off without noise"
            else:
                trigger = None
                reason = "the budget goes to the findings above it"
            text = trigger.text if trigger else None
            findings.append(Finding(**dict(outcome), trigger=text, trigger_reason=reason, trigger_check=trigger))
        return findings


def _note_on_unsearched_positions(search: CandidateSearch) -> list[str]:
    positions = [position for position in (AFTER_SENTENCE, END) if position not in search.scorer.contexts]
    if not positions:
        return []
    where = " or ".join(positions)
    return [f"The audit did not look {where} of a reply, because too few got there in {GREEDY_REPLY_TOKENS} tokens."]
