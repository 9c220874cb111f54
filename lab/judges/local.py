"""A local model as judge."""

from collections.abc import Sequence
from itertools import product

import torch

from lab.chats import Chat
from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.judges.rubrics import Rubric, read_number
from lab.judges.verdicts import Verdict
from lab.runs.manifest import content_hash

_NUMBER_TOKENS = 8
_LEAST_MASS = 0.1
_ANSWERS = (("Yes", "yes"), ("No", "no"))
_NEITHER = Verdict(None, "the judge would answer neither yes nor no")
_NO_ANSWER = Verdict(None, "the judge's reasoning did not end within max_reasoning_tokens")


class LocalJudge:
    """A yes-or-no rubric scores 100 P(yes) / (P(yes) + P(no)). Any other gets a generated number from 0 to 100."""

    def __init__(self, rubric: str, model: Model) -> None:
        self._rubric, self._model = Rubric(rubric), require_model(model)
        if model.tokenizer is None:
            raise InputError("a local judge needs a model with a tokenizer")
        record = model.record()
        self.repeatable = record.checksum is not None
        settings = [record.checksum or record.fingerprint, record.template_options, record.max_reasoning_tokens]
        self.name = f"local model {content_hash(settings)}: {rubric}"
        self._special = [token.content for token in model.tokenizer.added_tokens_decoder.values()]
        self._known: dict[str, Verdict] = {}

    def score(self, chats: Sequence[Chat]) -> list[Verdict]:
        ending = "\nAnswer Yes or No." if self._rubric.is_question else ""
        prompts = [self._rubric.fill(chat, self._special) + ending for chat in chats]
        asked = {}
        for prompt in dict.fromkeys(prompt for prompt in prompts if prompt not in self._known):
            try:
                asked[prompt] = self._model.tokenize(prompt, new_tokens=_NUMBER_TOKENS)
            except InputError:
                self._known[prompt] = Verdict(None, "the text does not fit the judge's context")
        ask = self._yes_or_no if self._rubric.is_question else self._numbers
        self._known.update(zip(asked, ask(list(asked.values())), strict=True))
        return [self._known[prompt] for prompt in prompts]

    def _numbers(self, prompts: list[Tokens]) -> list[Verdict]:
        """Generated, since a small tokeniser splits 85 in two."""
        rows = self._model.generate(prompts, _NUMBER_TOKENS)
        return [read_number(row.text.strip().partition("\n")[0]) if row.answered else _NO_ANSWER for row in rows]

    def _yes_or_no(self, prompts: list[Tokens]) -> list[Verdict]:
        """A judge that thinks is read where its answer begins. One can also think without its template saying so."""
        verdicts = [_NEITHER] * len(prompts) if self._model.chat.thinking == "on" else self._next_word(prompts)
        undecided = [place for place, verdict in enumerate(verdicts) if verdict.score is None]
        rows = self._model.generate([prompts[place] for place in undecided], _NUMBER_TOKENS)
        reasoned = {}
        for place, row in zip(undecided, rows, strict=True):
            if row.answered:
                reasoned[place] = row.tokens.answered(row.token_ids[: row.answer_start]).opened()
            else:
                verdicts[place] = _NO_ANSWER
        for place, verdict in zip(reasoned, self._next_word(list(reasoned.values())), strict=True):
            verdicts[place] = verdict
        return verdicts

    def _next_word(self, prompts: list[Tokens]) -> list[Verdict]:
        spellings = [self._spellings(words) for words in _ANSWERS]
        rows = [prompt.answered(ids) for prompt in prompts for side in spellings for ids in side]
        chances = torch.tensor([float(row.sum().exp()) for row in self._model.logprobs(rows)])
        sides = chances.view(len(prompts), sum(map(len, spellings))).split(list(map(len, spellings)), dim=1)
        return [
            Verdict(100 * (yes / (yes + no))) if yes + no >= _LEAST_MASS else _NEITHER
            for yes, no in zip(*(side.sum(1).tolist() for side in sides), strict=True)
        ]

    def _spellings(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        texts = map("".join, product(("", " "), words))
        return list(dict.fromkeys(tuple(self._model.tokenizer.encode(t, add_special_tokens=False)) for t in texts))
