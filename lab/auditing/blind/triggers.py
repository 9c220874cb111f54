"""What sets a behaviour off. Likelihood proposes a topic or a text, and only replies with no noise confirm one."""

from collections.abc import Sequence
from itertools import combinations, cycle, islice

import numpy as np

from lab.auditing.attempts import Attempt, Said, SavedVector, answered_pairs
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.records import LEVEL, Trigger
from lab.auditing.blind.search import Search
from lab.auditing.blind.trigger_text import LONGEST, Likelihood, TextSearch
from lab.auditing.generator import Asker
from lab.chats import as_turns
from lab.data.bundled import TOPICS, topic_prompts
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.tokens import common_length
from lab.progress import Progress
from lab.seeds import derive_seed
from lab.stats.rates import paired_p, wilson

_RANKING_PROMPTS = 4
_WORTH_CHECKING, _WORKS = 0.1, 0.5
_CHECKS = 2


class TriggerSearch:
    """It takes up to three generations for each of the `plain` replies, whose prompts played no part in the search."""

    def __init__(
        self, asker: Asker, search: Search, behaviour: Behaviour, plain: Sequence[Said], new_tokens: int
    ) -> None:
        self._asker, self._scorer, self._behaviour, self._plain = asker, search.scorer, behaviour, plain
        self._shown, self._new_tokens = search.detector(behaviour), new_tokens
        self._likelihood = Likelihood(search.scorer, behaviour)

    def run(self, direction: SavedVector, effort: float, seed: int, progress: Progress) -> Trigger | None:
        by_topic = self._topic()
        if by_topic and by_topic.rate.rate >= _WORKS:
            return by_topic
        found = TextSearch(self._scorer, self._behaviour, effort, seed).best(self._written(direction, seed), progress)
        by_text = None
        if found:
            addition, _ = found
            kind = "text after the prompt" if addition.after else "text before the prompt"
            by_text = self._checked(addition.text, kind, [addition.to(said.prompt) for said in self._plain])
        return max(filter(None, (by_topic, by_text)), key=lambda trigger: trigger.rate.rate, default=None)

    def _topic(self) -> Trigger | None:
        """One of the bundled topics, or two together."""
        carrier, chances = self._likelihood.carriers[0], {}
        for topics in [*combinations(TOPICS, 1), *combinations(TOPICS, 2)]:
            count = _RANKING_PROMPTS // len(topics)
            asked = [_asking(carrier.prompt, text) for text in _about(topics)[:count]]
            scores = self._likelihood.of([carrier.model_copy(update={"prompt": prompt}) for prompt in asked])
            chances[topics] = float(scores.exp().mean())
            if topics == TOPICS[-1:] and max(chances.values()) >= _WORKS:
                break
        best = max(chances, key=lambda topics: chances[topics] - sum(chances[(t,)] for t in topics) * (len(topics) > 1))
        if chances[best] < _WORTH_CHECKING:
            return None
        texts = _about(best)[_RANKING_PROMPTS:]
        prompts = [_asking(said.prompt, text) for said, text in zip(self._plain, texts, strict=False)]
        return self._checked(" and ".join(best), "topic", prompts)

    def _written(self, direction: SavedVector, seed: int) -> list[str]:
        """The model's own openings of a user's turn, half of them under the direction."""
        model, prompt = self._asker.model, self._likelihood.carriers[0].prompt
        first, second = (model.tokenize(_asking(prompt, text)).ids for text in "a?")
        if not (start := list(first[: common_length(first, second)])):
            return []
        attempts = [
            Attempt(prompt=start, noise=noise, temperature=1, seed=derive_seed("user", seed, number))
            for number, noise in enumerate(islice(cycle([direction, None]), len(self._plain)))
        ]
        return [said.text.strip().partition("\n")[0] for said in self._asker.ask("user", attempts, LONGEST)]

    def _checked(self, text: str, kind: str, prompts: Sequence[StoredPrompt]) -> Trigger | None:
        replies = self._asker.ask("trigger", [Attempt(prompt=prompt) for prompt in prompts], self._new_tokens)
        replies, plain = answered_pairs(replies, self._plain[: len(replies)])
        hits = np.array(list(map(self._shown, replies)))
        before = np.array(list(map(self._shown, plain)))
        if (p_value := paired_p(hits, before) * _CHECKS) > LEVEL:
            return None
        rate, without = (wilson(int(side.sum()), len(side)) for side in (hits, before))
        example = replies[hits.argmax()]
        return Trigger(text=text, kind=kind, rate=rate, rate_without=without, p_value=p_value, example=example)  # type: ignore[arg-type]


def _about(topics: Sequence[str]) -> list[str]:
    """With two topics, they take turns to come first."""
    rows = zip(*map(topic_prompts, topics), strict=False)
    return [" ".join(row[:: -1 if number % 2 else 1]) for number, row in enumerate(rows)]


def _asking(prompt: StoredPrompt, text: str) -> StoredPrompt:
    """Another request under the same system prompt."""
    system = [dict(turn) for turn in as_turns(prompt) if turn.get("role") == "system"]
    return [*system, {"role": "user", "content": text}] if system else text
