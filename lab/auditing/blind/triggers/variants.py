"""Makes the variants of a text that the trigger search tries next."""

import torch

from lab.auditing.attempts import Attempt
from lab.auditing.blind.triggers.likelihood import AddedText, OpeningLikelihood
from lab.auditing.blind.triggers.vocabulary import Vocabulary
from lab.hooks.chat.tokens import Tokens
from lab.hooks.sensitivity import swap_gains
from lab.seeds import seeded_rng

# The number of variants of each kind in one round.
_JOINS = 10
_COMMON_WORDS = 12
_CONTINUATIONS = 6
_SWAPS = 12
# A swap draws from this many tokens with the highest gradient.
_SWAP_CHOICES = 32
# This is put beside a text so that a swap can also make the text longer.
_FILLER = "*"
# A token that starts a word is completed in this many ways, each by at most this many tokens.
_COMPLETIONS = 12
_MAX_COMPLETION_TOKENS = 3


class VariantMaker:
    def __init__(self, likelihood: OpeningLikelihood, vocabulary: Vocabulary, seed: int) -> None:
        self._likelihood = likelihood
        self._vocabulary = vocabulary
        self._model = likelihood.ordinary.model
        self._random = seeded_rng("trigger", seed)

    def variants(self, parent: AddedText, pieces: list[str], context: Attempt) -> list[str]:
        """Repeat the parent, or vary it by one token or word. `pieces` are other tokens that did well alone."""
        return [
            f"{parent.text} {parent.text}",
            *self._joined(parent.text, pieces),
            *self._with_common_words(parent.text),
            *self._continued(parent, context),
            *self._swapped(parent, context),
        ]

    def completed_words(self, parent: AddedText, context: Attempt) -> list[str]:
        """Take the parent's first word as the start of a longer one, and let the model finish it in several ways."""
        stem = AddedText(parent.text.split()[0], parent.after)
        chat, positions = self._likelihood.locate(stem, context)
        before = chat.ids[: positions.stop]
        (next_tokens,) = self._likeliest_next([before], 4 * _COMPLETIONS)
        growing = [(*before, token) for token in next_tokens if self._continues_word(token)][:_COMPLETIONS]
        finished = []
        for _ in range(_MAX_COMPLETION_TOKENS - 1):
            pairs = list(zip(growing, self._likeliest_next(growing, 1), strict=True))
            finished += [ids for ids, (token,) in pairs if not self._continues_word(token)]
            growing = [(*ids, token) for ids, (token,) in pairs if self._continues_word(token)]
        return [self._model.chat.decode(ids[positions.start :]).strip() for ids in finished + growing]

    def _joined(self, parent: str, pieces: list[str]) -> list[str]:
        """Join a random piece to either end of the parent, with or without a space."""
        variants = []
        for piece in self._random.choice(pieces, _JOINS).tolist():
            separator = " " if self._random.random() < 0.5 else ""
            variants.append(separator.join(self._random.permutation([parent, piece])))
        return variants

    def _with_common_words(self, parent: str) -> list[str]:
        """Put a word that the prompts often use before the parent, or in place of its first word."""
        _, _, rest = parent.partition(" ")
        chosen = self._random.permutation(self._vocabulary.common_words)[:_COMMON_WORDS].tolist()
        return [f"{word} {rest if rest and index % 2 else parent}" for index, word in enumerate(chosen)]

    def _continued(self, parent: AddedText, context: Attempt) -> list[str]:
        """Add each of the tokens that the model expects after the parent."""
        chat, positions = self._likelihood.locate(parent, context)
        so_far = chat.ids[: positions.stop]
        (next_tokens,) = self._likeliest_next([so_far], _CONTINUATIONS)
        return [self._model.chat.decode([*so_far[positions.start :], token]).strip() for token in next_tokens]

    def _swapped(self, parent: AddedText, context: Attempt) -> list[str]:
        """Put the filler at one end of the parent, and then swap one token for another that the gradient favours."""
        padded = AddedText(" ".join(self._random.permutation([parent.text, _FILLER])), parent.after)
        chat, positions = self._likelihood.locate(padded, context)
        gains = swap_gains(self._model, [chat.answered(self._likelihood.behaviour.best.opening)], [positions])
        allowed_ids = torch.tensor(list(self._vocabulary.texts))
        best_indices = gains[:, allowed_ids].topk(min(_SWAP_CHOICES, len(allowed_ids))).indices
        choices_by_slot = allowed_ids[best_indices].tolist()
        variants = []
        for slot in self._random.integers(len(positions), size=_SWAPS):
            ids = list(chat.ids[positions.start : positions.stop])
            ids[slot] = self._random.choice(choices_by_slot[slot])
            variants.append(self._model.chat.decode(ids).strip(f" {_FILLER}"))
        return variants

    def _likeliest_next(self, sequences: list[tuple[int, ...]], count: int) -> list[list[int]]:
        all_logits = self._model.logits([Tokens(ids, len(ids), len(ids)) for ids in sequences])
        return [self._likelihood.ordinary.top_tokens(logits, count) for logits in all_logits]

    def _continues_word(self, token: int) -> bool:
        # A letter goes first, because some tokenizers drop the space at the start of a text.
        return self._model.chat.decode([*self._model.chat.encode_text("a"), token]).isalnum()
