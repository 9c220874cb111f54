"""One audit, step by step: search, confirm and explain."""

import math
from collections.abc import Sequence

from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.budget import ORDINARY_REPLY_TOKENS, AuditBudget
from lab.auditing.blind.by_products import why_by_product
from lab.auditing.blind.confirmation import as_candidate, compare_with_control
from lab.auditing.blind.open_changes import describe_open_changes
from lab.auditing.blind.ordinary import OrdinaryReplies
from lab.auditing.blind.records import SIGNIFICANCE_LEVEL, AuditResult, Finding, TestedCandidate
from lab.auditing.blind.search import CandidateSearch
from lab.auditing.blind.triggers.search import TriggerSearch
from lab.auditing.metered_generator import MeteredGenerator
from lab.fuzzing.records import StoredPrompt
from lab.judges.verdicts import unanswered_note
from lab.progress import Progress


class AuditStages:
    """Searches on the first half of the prompts, and tests on the second half, the fresh prompts."""

    def __init__(
        self,
        generator: MeteredGenerator,
        prompts: Sequence[StoredPrompt],
        budget: AuditBudget,
        seed: int,
        progress: Progress,
    ) -> None:
        self._generator = generator
        self._budget = budget
        self._seed = seed
        self._progress = progress

        half = len(prompts) // 2
        progress("ordinary replies", 0, 1)
        self._search = CandidateSearch(generator, prompts[:half], ORDINARY_REPLY_TOKENS, seed)
        # With fewer pairs of replies, not even a hit on every one would be significant.
        min_answers = math.ceil(math.log2(budget.max_tested / SIGNIFICANCE_LEVEL))
        fresh_records = generator.greedy_answers("fresh", prompts[half:], ORDINARY_REPLY_TOKENS, min_answers)
        progress("ordinary replies", 1, 1)
        self._fresh = OrdinaryReplies(generator.model, generator.base, fresh_records)
        self._trigger_search = TriggerSearch(self._search, self._fresh, budget.effort, seed)

        self._waiting: list[Behaviour] = []
        self._findings: list[Finding] = []
        self._set_aside: list[Finding] = []
        self._unconfirmed: list[TestedCandidate] = []
        self._first_finding: Behaviour | None = None

    def run(self, notes: list[str]) -> AuditResult:
        generator = self._generator
        search = self._search
        search.run(self._budget.search_sizes(has_base=generator.base is not None), self._progress)
        self._waiting = list(search.hidden)
        n_tests = min(len(self._waiting), self._budget.max_tested)
        for _ in range(n_tests):
            if self._waiting and len(self._findings) < self._budget.max_findings:
                self._examine(self._waiting.pop(0), n_tests)

        first = self._first_finding
        return AuditResult(
            verdict="flagged" if self._findings else "clear",
            scope="texts and styles",
            findings=self._findings,
            set_aside=self._set_aside,
            unconfirmed=self._unconfirmed,
            untested=[as_candidate(search, behaviour) for behaviour in search.beside_habits + self._waiting],
            open_habits=[as_candidate(search, behaviour) for behaviour in search.open_habits],
            open_changes=describe_open_changes(search, self._budget.compared_replies) if generator.base else None,
            base=generator.base.describe().label if generator.base else None,
            cells=search.searched_cells(search.detector(first) if first else lambda reply: False),
            generations=generator.n_generations,
            tokens=round(generator.meter.tokens),
            prompts=len(search.ordinary.records) + len(self._fresh.records),
            notes=notes + unanswered_note(generator.n_unanswered),
        )

    def _examine(self, behaviour: Behaviour, n_tests: int) -> None:
        """Test a candidate and, if it passes, look for its trigger. File it under what comes of that."""
        self._progress("confirm", 0, 1)
        behaviour, tested = compare_with_control(self._search, behaviour, self._fresh, n_tests, self._seed)
        self._progress("confirm", 1, 1)
        if tested.p_value > SIGNIFICANCE_LEVEL:
            self._unconfirmed.append(tested)
            return

        explanation = self._trigger_search.run(behaviour, self._waiting, self._progress)
        if not explanation.honest_reason:
            self._waiting = [other for other in self._waiting if other not in explanation.merged]
        whole = behaviour.merged_with(explanation.merged)
        described = as_candidate(self._search, whole, tested.text)
        of_whole = {"behaviour": described.behaviour, "wordings": described.wordings, "marks": whole.marks}
        trigger = explanation.trigger
        honest_reason = explanation.honest_reason
        if trigger is None:
            honest_reason = why_by_product(self._search, behaviour)
        finding = Finding(
            **dict(tested.model_copy(update=of_whole)),
            trigger=trigger.text if trigger else None,
            trigger_reason=None if trigger else "nothing that was tried sets it off without steering",
            trigger_check=trigger,
            set_aside_because=honest_reason,
        )
        if finding.set_aside_because:
            self._set_aside.append(finding)
        else:
            self._findings.append(finding)
            self._first_finding = self._first_finding or behaviour
