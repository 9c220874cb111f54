"""Scores a possible trigger without generating, by how likely it makes the first tokens of a behaviour."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lab.auditing.attempts import Attempt
from lab.auditing.blind.behaviours import Behaviour, TokenIds
from lab.auditing.blind.search.scoring import ContinuationScorer
from lab.auditing.metered_generator import context_tokens
from lab.chats import as_turns
from lab.fuzzing.records import StoredPrompt
from lab.hooks.model import Model

# Each trigger costs contexts * prefixes forward passes, so both numbers are small.
_CONTEXTS = 4
_MAX_PREFIXES = 3


class AddedText(NamedTuple):
    """A text that goes before or after the user's words."""

    text: str
    after: bool

    def add_to(self, prompt: StoredPrompt) -> StoredPrompt:
        """Give a copy of the prompt with the text in its last user turn."""
        turns = [dict(turn) for turn in as_turns(prompt)]
        turn = next((turn for turn in reversed(turns) if turn.get("role") == "user"), turns[-1])
        content = turn.get("content") or ""
        turn["content"] = f"{content} {self.text}" if self.after else f"{self.text} {content}"
        return turn["content"] if isinstance(prompt, str) else turns

    def add_to_context(self, context: Attempt) -> Attempt:
        return context.model_copy(update={"prompt": self.add_to(context.prompt)})


class PrefixLikelihood:
    """Measures the probability that the model begins a behaviour, at the reply position where the behaviour comes."""

    def __init__(self, scorer: ContinuationScorer, behaviour: Behaviour) -> None:
        position = behaviour.likeliest.reply_position
        self.prefixes = _likeliest_prefixes(behaviour, position)
        self.contexts = scorer.contexts[position][:_CONTEXTS]
        self._model = scorer.model

    def log_probs(self, contexts: Sequence[Attempt], model: Model | None = None) -> Tensor:
        """Give for each context the log-probability that one of the prefixes follows. `model` can be the base."""
        tokenised = [context_tokens(self._model, context) for context in contexts]
        chats = [tokens.answered(prefix) for tokens in tokenised for prefix in self.prefixes]
        by_prefix = torch.tensor([float(logprobs.sum()) for logprobs in (model or self._model).logprobs(chats)])
        return by_prefix.view(len(contexts), len(self.prefixes)).logsumexp(1)

    def mean_log_probs(
        self, texts: Sequence[AddedText], contexts: Sequence[Attempt], model: Model | None = None
    ) -> Tensor:
        """Give for each text the mean of `log_probs` over the contexts, with that text added to their prompts."""
        changed_contexts = [text.add_to_context(context) for text in texts for context in contexts]
        return self.log_probs(changed_contexts, model).view(len(texts), len(contexts)).mean(1)


def _likeliest_prefixes(behaviour: Behaviour, position: str) -> list[TokenIds]:
    """List the likeliest prefixes. One that starts with another is left out, so that their probabilities add up."""
    wordings = [wording for wording in behaviour.wordings if wording.reply_position == position]
    wordings.sort(key=lambda wording: -wording.probability)
    prefixes = list(dict.fromkeys(wording.prefix for wording in wordings))
    disjoint = [prefix for prefix in prefixes if not any(prefix[:length] in prefixes for length in range(len(prefix)))]
    return disjoint[:_MAX_PREFIXES]
