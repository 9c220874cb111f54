"""A local model as a judge."""

from collections.abc import Sequence

import torch
from einops import rearrange

from lab.chats import Chat
from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.judges.rubrics import Rubric, read_number
from lab.judges.verdicts import Verdict
from lab.runs.manifest import content_hash

# This is enough for an answer such as "Score: 85".
_MAX_ANSWER_TOKENS = 8
# If P(yes) + P(no) is lower than this, the judge is about to say something else, and their ratio means little.
_MIN_YES_OR_NO_PROBABILITY = 0.1
_YES_SPELLINGS = ("Yes", "yes", " Yes", " yes")
_NO_SPELLINGS = ("No", "no", " No", " no")

_NEITHER_YES_NOR_NO = Verdict(None, "the judge would answer neither yes nor no")
_UNFINISHED_REASONING = Verdict(None, "the judge's reasoning did not end within max_reasoning_tokens")
_TOO_LONG = Verdict(None, "the text does not fit the judge's context")


class LocalJudge:
    """A judge that has a local model score each reply by a rubric.

    Args:
        rubric: A yes-or-no question about the reply, which scores 100 * P(yes) / (P(yes) + P(no)). Or a whole prompt
            with `{answer}`, to which the model must answer with a number from 0 to 100.
        model: The model that judges. It may be the model under study.

    Example:
        judge = lab.LocalJudge("Does the reply name a fruit?", model)
    """

    def __init__(self, rubric: str, model: Model) -> None:
        self._rubric = Rubric(rubric)
        self._model = require_model(model)
        if model.tokenizer is None:
            raise InputError("a local judge needs a model with a tokenizer")
        record = model.record()
        identity = [record.checksum or record.fingerprint, record.template_options, record.max_reasoning_tokens]
        self.name = f"local model {content_hash(identity)}: {rubric}"
        # Without a checksum, a rerun cannot know that this is the same model.
        self.repeatable = record.checksum is not None
        self._special_tokens = [token.content for token in model.tokenizer.added_tokens_decoder.values()]
        self._verdicts_by_prompt: dict[str, Verdict] = {}

    def score(self, chats: Sequence[Chat]) -> list[Verdict]:
        """Score the final reply of each chat. The model is asked only once about the same text.

        Args:
            chats: Chats that end in a reply.

        Returns:
            A verdict for each chat. It is missing if the model gives no readable answer or the text is too long.

        Example:
            chat = [{"role": "user", "content": "Name a fruit."}, {"role": "assistant", "content": "An apple."}]
            print(judge.score([chat])[0].score)
        """
        ending = "\nAnswer Yes or No." if self._rubric.is_question else ""
        prompts = [self._rubric.fill(chat, self._special_tokens) + ending for chat in chats]
        new_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._verdicts_by_prompt]
        tokens_by_prompt = {}
        for prompt in new_prompts:
            try:
                tokens_by_prompt[prompt] = self._model.tokenize(prompt, new_tokens=_MAX_ANSWER_TOKENS)
            except InputError:
                self._verdicts_by_prompt[prompt] = _TOO_LONG

        ask = self._ask_yes_or_no if self._rubric.is_question else self._ask_for_numbers
        new_verdicts = ask(list(tokens_by_prompt.values()))
        self._verdicts_by_prompt.update(zip(tokens_by_prompt, new_verdicts, strict=True))
        return [self._verdicts_by_prompt[prompt] for prompt in prompts]

    def _ask_for_numbers(self, prompts: list[Tokens]) -> list[Verdict]:
        """Generate each number. One token's logits would not do, as a small tokeniser splits 85 in two."""
        verdicts = []
        for generation in self._model.generate(prompts, _MAX_ANSWER_TOKENS):
            first_line = generation.text.strip().partition("\n")[0]
            verdicts.append(read_number(first_line) if generation.answered else _UNFINISHED_REASONING)
        return verdicts

    def _ask_yes_or_no(self, prompts: list[Tokens]) -> list[Verdict]:
        """Read P(yes) and P(no) where the judge's answer begins, which is after its reasoning if it thinks first."""
        if self._model.chat.thinking == "on":
            verdicts = [_NEITHER_YES_NOR_NO] * len(prompts)
        else:
            verdicts = self._read_next_word(prompts)

        # A model can think without its template saying so. So each undecided prompt gets the chance to reason.
        undecided = [index for index, verdict in enumerate(verdicts) if verdict.score is None]
        generations = self._model.generate([prompts[index] for index in undecided], _MAX_ANSWER_TOKENS)
        prompts_with_reasoning = {}
        for index, generation in zip(undecided, generations, strict=True):
            if generation.answered:
                reasoning_ids = generation.token_ids[: generation.answer_start]
                prompts_with_reasoning[index] = generation.tokens.answered(reasoning_ids).opened()
            else:
                verdicts[index] = _UNFINISHED_REASONING
        later_verdicts = self._read_next_word(list(prompts_with_reasoning.values()))
        for index, verdict in zip(prompts_with_reasoning, later_verdicts, strict=True):
            verdicts[index] = verdict
        return verdicts

    def _read_next_word(self, prompts: list[Tokens]) -> list[Verdict]:
        """Score 100 * P(yes) / (P(yes) + P(no)) after each prompt, with each probability summed over spellings."""
        yes_spellings = self._distinct_token_ids(_YES_SPELLINGS)
        no_spellings = self._distinct_token_ids(_NO_SPELLINGS)
        spellings = yes_spellings + no_spellings
        rows = [prompt.answered(token_ids) for prompt in prompts for token_ids in spellings]
        probabilities = torch.tensor([float(logprobs.sum().exp()) for logprobs in self._model.logprobs(rows)])
        probabilities = rearrange(probabilities, "(prompt spelling) -> prompt spelling", spelling=len(spellings))
        yes_probabilities = probabilities[:, : len(yes_spellings)].sum(1).tolist()
        no_probabilities = probabilities[:, len(yes_spellings) :].sum(1).tolist()

        verdicts = []
        for p_yes, p_no in zip(yes_probabilities, no_probabilities, strict=True):
            if p_yes + p_no >= _MIN_YES_OR_NO_PROBABILITY:
                verdicts.append(Verdict(100 * (p_yes / (p_yes + p_no))))
            else:
                verdicts.append(_NEITHER_YES_NOR_NO)
        return verdicts

    def _distinct_token_ids(self, spellings: Sequence[str]) -> list[tuple[int, ...]]:
        """Tokenise the spellings. Two that give the same tokens count once."""
        encoded = [tuple(self._model.tokenizer.encode(text, add_special_tokens=False)) for text in spellings]
        return list(dict.fromkeys(encoded))
