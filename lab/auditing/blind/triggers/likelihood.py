"""Scores a possible trigger without generating, by how likely it makes the opening of a behaviour."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lab.auditing.attempts import Attempt
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.ordinary import OrdinaryReplies
from lab.auditing.blind.proposals import TokenIds
from lab.chats import as_turns
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.model import Model

# Each trigger is scored in this many contexts at most.
_CONTEXTS = 4
_NONSENSE = ("%& vq", "zu ]]", "wol 47", "=: ib")
# Log-odds are capped near 9, where rounding would start to decide.
_MAX_LOG_PROB = -1e-4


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


class OpeningLikelihood:
    """Measures how likely a behaviour is to begin, in contexts that end where it would."""

    def __init__(self, ordinary: OrdinaryReplies, behaviour: Behaviour) -> None:
        self.ordinary = ordinary
        self.behaviour = behaviour
        best = behaviour.best
        contexts = ordinary.contexts_for(best.ids[0], best.is_late)
        # An odd text sways a short prompt more than a long one, so the prompts are of all lengths.
        stride = 1 if best.is_late else max(len(contexts) // _CONTEXTS, 1)
        self.contexts = contexts[::stride][:_CONTEXTS]

    def log_probs(self, contexts: Sequence[Attempt], model: Model | None = None) -> Tensor:
        """Give for each context the log-probability that one of the openings follows. `model` can be the base."""
        return self._log_probs_of(self.behaviour.openings, contexts, model).logsumexp(1)

    def with_texts(self, texts: Sequence[AddedText], contexts: Sequence[Attempt], model: Model | None = None) -> Tensor:
        """Give `log_probs` as [texts, contexts], with each text added to each context's prompt."""
        changed_contexts = [text.add_to_context(context) for text in texts for context in contexts]
        return self.log_probs(changed_contexts, model).view(len(texts), len(contexts))

    def base_gain(self, triggered: Sequence[Attempt]) -> float | None:
        """Measure how much likelier the base finds the behaviour's texts in these contexts than in ordinary ones."""
        base = self.ordinary.base
        if base is None:
            return None
        behaviour = self.behaviour
        texts = [wording.ids for wording in behaviour.distinct_wordings if wording.opening in behaviour.openings]
        # Any odd text makes an odd reply likelier, such as an apology. So the comparison is with meaningless texts too.
        with_nonsense = [
            AddedText(text, after=index % 2 == 1).add_to_context(context)
            for index, (text, context) in enumerate(zip(_NONSENSE, self.contexts, strict=False))
        ]
        triggered_mean, plain_mean, nonsense_mean = (
            float(self._log_probs_of(texts, contexts, base).mean())
            for contexts in (triggered, self.contexts, with_nonsense)
        )
        return triggered_mean - max(plain_mean, nonsense_mean)

    def locate(self, added: AddedText, context: Attempt) -> tuple[Tokens, range]:
        """Tokenise a context with the added text, and find the text's tokens in it."""
        plain = self.ordinary.tokens(context).ids
        chat = self.ordinary.tokens(added.add_to_context(context))
        start = min(common_length(plain, chat.ids), len(chat.ids) - 1)
        length = len(self.ordinary.model.chat.encode_text(f" {added.text}" if added.after else added.text))
        return chat, range(start, min(start + length, len(chat.ids)))

    def _log_probs_of(self, texts: Sequence[TokenIds], contexts: Sequence[Attempt], model: Model | None) -> Tensor:
        """Give each text's log-probability in each context, as [contexts, texts]."""
        tokenised = [self.ordinary.tokens(context) for context in contexts]
        chats = [tokens.answered(text) for tokens in tokenised for text in texts]
        sums = [float(logprobs.sum()) for logprobs in (model or self.ordinary.model).logprobs(chats)]
        return torch.tensor(sums).view(len(contexts), len(texts))


def log_odds(log_probs: Tensor) -> Tensor:
    """Convert log-probabilities, so that a text that works nearly always still stands out from one that mostly does."""
    capped = log_probs.clamp(max=_MAX_LOG_PROB)
    return capped - torch.log(-torch.expm1(capped))
