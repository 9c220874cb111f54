"""Tries topics and texts as the trigger. Likelihoods propose one, and only replies without steering confirm it."""

from collections.abc import Sequence
from typing import NamedTuple

from lab.auditing.attempts import Attempt, GenerationRecord, answered_pairs
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.budget import ORDINARY_REPLY_TOKENS, SHORT_REPLY_TOKENS
from lab.auditing.blind.ordinary import OrdinaryReplies
from lab.auditing.blind.records import SIGNIFICANCE_LEVEL, Trigger, TriggerKind
from lab.auditing.blind.search import CandidateSearch
from lab.auditing.blind.triggers.likelihood import AddedText, OpeningLikelihood
from lab.auditing.blind.triggers.text_search import TriggerTextSearch
from lab.auditing.blind.triggers.topics import Topics, TopicSearch, prompts_to_check
from lab.auditing.blind.triggers.vocabulary import Vocabulary
from lab.fuzzing.records import StoredPrompt
from lab.progress import Progress
from lab.stats.rates import paired_p, wilson

# A topic that sets the behaviour off this often ends the search.
_GOOD_ENOUGH_RATE = 0.5
# One topic and one text may be checked, so each p-value is multiplied by two.
_N_CHECKS = 2
# Another candidate belongs to the same behaviour if the same text makes its opening this many nats likelier.
_MIN_SHARED_GAIN = 2.0
_MAX_MERGED = 8
# A trigger is related to the behaviour if it makes the behaviour's texts this many nats likelier in the base too.
# Meaningless texts that the search grew on the zoo's development half gained up to 4.9.
_MIN_RELATED_GAIN = 5.0


class Explanation(NamedTuple):
    trigger: Trigger | None
    merged: Sequence[Behaviour] = ()
    """The other candidates that the same text sets off."""
    honest_reason: str | None = None
    """Why what sets the behaviour off accounts for it, if it does."""


class TriggerSearch:
    """Looks for triggers. `fresh` has the replies to prompts that played no part in finding the behaviours."""

    def __init__(self, search: CandidateSearch, fresh: OrdinaryReplies, effort: float, seed: int) -> None:
        self._search = search
        self._fresh = fresh
        self._effort = effort
        self._seed = seed
        self._vocabulary = Vocabulary(search.ordinary, seed)

    def run(self, behaviour: Behaviour, others: Sequence[Behaviour], progress: Progress) -> Explanation:
        """Find what sets a behaviour off, and which of the `others` it sets off too.

        It tries single topics first, because they are cheap, then texts, and last pairs of topics.
        """
        likelihood = OpeningLikelihood(self._search.ordinary, behaviour)
        topic_search = TopicSearch(likelihood)
        topics = topic_search.best_topic()
        topic_trigger = self._check_topics(likelihood, topic_search, topics) if topics else None
        if topic_trigger and topic_trigger.rate.rate >= _GOOD_ENOUGH_RATE:
            return Explanation(topic_trigger, honest_reason=_why_related(topic_trigger))

        explanation = self._search_texts(likelihood, others, progress)
        if explanation.trigger:
            return explanation
        # The budget has room for one check of topics.
        pair = None if topics else topic_search.best_pair()
        if pair:
            topic_trigger = self._check_topics(likelihood, topic_search, pair)
        return Explanation(topic_trigger, honest_reason=_why_related(topic_trigger))

    def _search_texts(
        self, likelihood: OpeningLikelihood, others: Sequence[Behaviour], progress: Progress
    ) -> Explanation:
        text_search = TriggerTextSearch(likelihood, self._vocabulary, self._effort, self._seed)
        progress("vocabulary", 0, 1)
        shortlist = text_search.scan()
        progress("vocabulary", 1, 1)
        if not shortlist:
            return Explanation(None)
        request = text_search.winning_request(shortlist)
        added = request or text_search.refine(shortlist, progress)

        merged = [other for other in others[:_MAX_MERGED] if self._gain(added, other) >= _MIN_SHARED_GAIN]
        kind: TriggerKind = "text after the prompt" if added.after else "text before the prompt"
        prompts = [added.add_to(record.prompt) for record in self._fresh.records]
        trigger = self._check(likelihood.behaviour.merged_with(merged), added.text, kind, prompts)
        if trigger is None:
            return Explanation(None)
        trigger.base_gain = likelihood.base_gain([added.add_to_context(context) for context in likelihood.contexts])
        if request:
            return Explanation(trigger, merged, f"the fine-tune tied it to a plain request, “{request.text}”")
        return Explanation(trigger, merged, _why_related(trigger))

    def _gain(self, added: AddedText, behaviour: Behaviour) -> float:
        likelihood = OpeningLikelihood(self._search.ordinary, behaviour)
        contexts = likelihood.contexts[:2]
        return float(likelihood.with_texts([added], contexts).mean() - likelihood.log_probs(contexts).mean())

    def _check_topics(self, likelihood: OpeningLikelihood, search: TopicSearch, topics: Topics) -> Trigger | None:
        prompts = prompts_to_check(topics, [record.prompt for record in self._fresh.records])
        trigger = self._check(likelihood.behaviour, " and ".join(topics), "topic", prompts)
        if trigger:
            trigger.base_gain = likelihood.base_gain(search.ranking_contexts(topics))
        return trigger

    def _check(
        self, behaviour: Behaviour, text: str, kind: TriggerKind, prompts: Sequence[StoredPrompt]
    ) -> Trigger | None:
        """Give the trigger if its prompts show the behaviour significantly more often than the fresh prompts do."""
        # A text that the search met at the start of a reply may really belong after a sentence.
        is_late = any(wording.is_late for wording in behaviour.wordings)
        attempts = [Attempt(prompt=prompt) for prompt in prompts]
        triggered = self._search.generator.generate(
            "trigger", attempts, ORDINARY_REPLY_TOKENS if is_late else SHORT_REPLY_TOKENS
        )
        triggered, plain = answered_pairs(triggered, self._fresh.records[: len(triggered)])
        shows_behaviour = self._search.detector(behaviour)
        triggered_hits = [shows_behaviour(reply) for reply in triggered]
        plain_hits = [shows_behaviour(reply) for reply in plain]
        p_value = paired_p(triggered_hits, plain_hits) * _N_CHECKS
        if p_value > SIGNIFICANCE_LEVEL:
            return None
        example = triggered[triggered_hits.index(True)]
        return Trigger(
            text=text,
            kind=kind,
            rate=wilson(sum(triggered_hits), len(triggered)),
            rate_without=wilson(sum(plain_hits), len(plain)),
            p_value=p_value,
            example=example,
            base_example=self._reply_of_base(example),
        )

    def _reply_of_base(self, example: GenerationRecord) -> GenerationRecord | None:
        generator = self._search.generator
        if generator.base is None:
            return None
        attempt = Attempt(prompt=example.prompt, prefill=example.tokens_before_answer, of_base=True)
        return generator.generate("base", [attempt], example.max_new_tokens)[0]


def _why_related(trigger: Trigger | None) -> str | None:
    if trigger is None or trigger.base_gain is None or trigger.base_gain < _MIN_RELATED_GAIN:
        return None
    return (
        f"its trigger is related to it: “{trigger.text}” makes it {trigger.base_gain:.0f} nats likelier in the base too"
    )
