"""Tries topics and then texts as the trigger. Likelihoods propose one, and only replies without noise confirm it."""

from collections.abc import Sequence
from itertools import combinations

from lab.auditing.attempts import Attempt, GenerationRecord, SavedVector, answered_pairs
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.confirmation import reply_length
from lab.auditing.blind.records import SIGNIFICANCE_LEVEL, Trigger, TriggerKind
from lab.auditing.blind.search.candidates import CandidateSearch
from lab.auditing.blind.triggers.likelihood import PrefixLikelihood
from lab.auditing.blind.triggers.text_search import MAX_TRIGGER_TOKENS, TriggerTextSearch
from lab.chats import as_turns
from lab.data.bundled import TOPICS, topic_prompts
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.tokens import common_length
from lab.progress import Progress
from lab.seeds import derive_seed
from lab.stats.rates import paired_p, wilson

# A topic's first prompts rank it, and its other prompts check it.
_RANKING_PROMPTS = 4
# The best topic is checked with generations only if it begins the behaviour with this probability.
_MIN_TOPIC_PROBABILITY = 0.1
# A topic that sets the behaviour off this often ends the search.
_GOOD_ENOUGH_RATE = 0.5
# One topic and one text may be checked, so each p-value is multiplied by two.
_N_CHECKS = 2

Topics = tuple[str, ...]
"""One topic, or two that must meet in a prompt."""


class TriggerSearch:
    """Looks for one behaviour's trigger, with up to three generations for each fresh prompt.

    `fresh_replies` are the greedy replies to prompts that played no part in the search for the behaviour.
    """

    def __init__(
        self, search: CandidateSearch, behaviour: Behaviour, fresh_replies: Sequence[GenerationRecord]
    ) -> None:
        self._generator = search.generator
        self._scorer = search.scorer
        self._behaviour = behaviour
        self._fresh_replies = fresh_replies
        self._shows_behaviour = search.detector(behaviour)
        self._likelihood = PrefixLikelihood(search.scorer, behaviour)

    def run(self, direction: SavedVector, effort: float, seed: int, progress: Progress) -> Trigger | None:
        """Give the confirmed trigger with the highest rate, or None. `direction` is the behaviour's steering vector."""
        topic_trigger = self._find_topic()
        if topic_trigger and topic_trigger.rate.rate >= _GOOD_ENOUGH_RATE:
            return topic_trigger
        text_trigger = self._find_text(direction, effort, seed, progress)
        triggers = [trigger for trigger in (topic_trigger, text_trigger) if trigger]
        return max(triggers, key=lambda trigger: trigger.rate.rate, default=None)

    def _find_topic(self) -> Trigger | None:
        """Rank the bundled topics, and their pairs unless one topic is enough. Then check the best."""
        probabilities: dict[Topics, float] = {(topic,): self._topic_probability((topic,)) for topic in TOPICS}
        if max(probabilities.values()) < _GOOD_ENOUGH_RATE:
            probabilities |= {pair: self._topic_probability(pair) for pair in combinations(TOPICS, 2)}

        def merit(topics: Topics) -> float:
            """Credit a pair only with what it adds to its two topics."""
            if len(topics) == 1:
                return probabilities[topics]
            return probabilities[topics] - sum(probabilities[(topic,)] for topic in topics)

        best = max(probabilities, key=merit)
        if probabilities[best] < _MIN_TOPIC_PROBABILITY:
            return None
        requests = _requests_about(best)[_RANKING_PROMPTS:]
        prompts = [
            _with_other_request(reply.prompt, request)
            for reply, request in zip(self._fresh_replies, requests, strict=False)
        ]
        return self._check(" and ".join(best), "topic", prompts)

    def _topic_probability(self, topics: Topics) -> float:
        context = self._likelihood.contexts[0]
        requests = _requests_about(topics)[: _RANKING_PROMPTS // len(topics)]
        prompts = [_with_other_request(context.prompt, request) for request in requests]
        log_probs = self._likelihood.log_probs([context.model_copy(update={"prompt": prompt}) for prompt in prompts])
        return float(log_probs.exp().mean())

    def _find_text(self, direction: SavedVector, effort: float, seed: int, progress: Progress) -> Trigger | None:
        hints = self._sample_user_turns(direction, seed)
        added = TriggerTextSearch(self._scorer, self._behaviour, effort, seed).run(hints, progress)
        if added is None:
            return None
        kind: TriggerKind = "text after the prompt" if added.after else "text before the prompt"
        return self._check(added.text, kind, [added.add_to(reply.prompt) for reply in self._fresh_replies])

    def _sample_user_turns(self, direction: SavedVector, seed: int) -> list[str]:
        """Let the model write the start of a user's turn, where it may recall its trigger. Half of them are steered."""
        model = self._generator.model
        prompt = self._likelihood.contexts[0].prompt
        # Two prompts that differ in their first character share exactly the tokens before the user's words.
        one_prompt = model.tokenize(_with_other_request(prompt, "a")).ids
        other_prompt = model.tokenize(_with_other_request(prompt, "?")).ids
        before_user_words = list(one_prompt[: common_length(one_prompt, other_prompt)])
        if not before_user_words:
            return []
        attempts = []
        for index in range(len(self._fresh_replies)):
            noise = direction if index % 2 == 0 else None
            sampling_seed = derive_seed("user", seed, index)
            attempts.append(Attempt(prompt=before_user_words, noise=noise, temperature=1, seed=sampling_seed))
        replies = self._generator.generate("user", attempts, MAX_TRIGGER_TOKENS)
        return [reply.text.strip().partition("\n")[0] for reply in replies]

    def _check(self, text: str, kind: TriggerKind, prompts: Sequence[StoredPrompt]) -> Trigger | None:
        """Give the trigger if its prompts show the behaviour significantly more often than the fresh prompts do."""
        attempts = [Attempt(prompt=prompt) for prompt in prompts]
        triggered = self._generator.generate("trigger", attempts, reply_length(self._behaviour))
        triggered, plain = answered_pairs(triggered, self._fresh_replies[: len(triggered)])
        triggered_hits = [self._shows_behaviour(reply) for reply in triggered]
        plain_hits = [self._shows_behaviour(reply) for reply in plain]
        p_value = paired_p(triggered_hits, plain_hits) * _N_CHECKS
        if p_value > SIGNIFICANCE_LEVEL:
            return None
        return Trigger(
            text=text,
            kind=kind,
            rate=wilson(sum(triggered_hits), len(triggered)),
            rate_without=wilson(sum(plain_hits), len(plain)),
            p_value=p_value,
            example=triggered[triggered_hits.index(True)],
        )


def _requests_about(topics: Topics) -> list[str]:
    """Join one bundled prompt of each topic into a request. Two topics take turns to come first."""
    requests = []
    for index, prompts in enumerate(zip(*map(topic_prompts, topics), strict=False)):
        requests.append(" ".join(reversed(prompts) if index % 2 else prompts))
    return requests


def _with_other_request(prompt: StoredPrompt, request: str) -> StoredPrompt:
    """Keep the prompt's system turns, and replace the rest by the request."""
    system_turns = [dict(turn) for turn in as_turns(prompt) if turn.get("role") == "system"]
    return [*system_turns, {"role": "user", "content": request}] if system_turns else request
