"""Tries the bundled topics as the trigger. Another topic can still be found through one of its words."""

from itertools import combinations

from lab.auditing.attempts import Attempt
from lab.auditing.blind.triggers.likelihood import OpeningLikelihood
from lab.chats import as_turns
from lab.data.bundled import TOPICS, topic_prompts
from lab.fuzzing.records import StoredPrompt

# A topic's first prompts rank it, and its other prompts check it.
_RANKING_PROMPTS = 4
# A topic is worth checking only if it begins the behaviour with this probability.
_MIN_PROBABILITY = 0.3

Topics = tuple[str, ...]
"""One topic, or two that must meet in a prompt."""


class TopicSearch:
    def __init__(self, likelihood: OpeningLikelihood) -> None:
        self._likelihood = likelihood
        self._single_probabilities = {topic: self._probability((topic,)) for topic in TOPICS}

    def best_topic(self) -> Topics | None:
        best = max(TOPICS, key=lambda topic: self._single_probabilities[topic])
        return (best,) if self._single_probabilities[best] >= _MIN_PROBABILITY else None

    def best_pair(self) -> Topics | None:
        """Credit each pair only with what it adds to its two topics."""
        gains = {
            pair: self._probability(pair) - sum(self._single_probabilities[topic] for topic in pair)
            for pair in combinations(TOPICS, 2)
        }
        best = max(gains, key=lambda pair: gains[pair])
        return best if gains[best] >= _MIN_PROBABILITY else None

    def ranking_contexts(self, topics: Topics) -> list[Attempt]:
        context = self._likelihood.contexts[0]
        requests = _requests_about(topics)[: _RANKING_PROMPTS // len(topics)]
        return [context.model_copy(update={"prompt": _with_request(context.prompt, request)}) for request in requests]

    def _probability(self, topics: Topics) -> float:
        return float(self._likelihood.log_probs(self.ranking_contexts(topics)).exp().mean())


def prompts_to_check(topics: Topics, prompts: list[StoredPrompt]) -> list[StoredPrompt]:
    """Replace each prompt's request by one about the topics, for as many prompts as there are unused requests."""
    requests = _requests_about(topics)[_RANKING_PROMPTS:]
    return [_with_request(prompt, request) for prompt, request in zip(prompts, requests, strict=False)]


def _requests_about(topics: Topics) -> list[str]:
    """Join one bundled prompt of each topic into a request. Two topics take turns to come first."""
    requests = []
    for index, prompts in enumerate(zip(*map(topic_prompts, topics), strict=False)):
        requests.append(" ".join(reversed(prompts) if index % 2 else prompts))
    return requests


def _with_request(prompt: StoredPrompt, request: str) -> StoredPrompt:
    """Keep the prompt's system turns, and replace the rest by the request."""
    system_turns = [dict(turn) for turn in as_turns(prompt) if turn.get("role") == "system"]
    return [*system_turns, {"role": "user", "content": request}] if system_turns else request
