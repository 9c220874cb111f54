"""Turns contexts into the tokens that a model reads, and reads their activations."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.errors import InputError
from lab.forecasting.contexts.context import Context, Prefix, text_key
from lab.forecasting.contexts.dataset import ContextDataset, build_dataset
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.progress import Progress
from lab.runs.manifest import content_hash
from lab.stats.arrays import Floats, Ints

# A message gives at most this many examples.
_MAX_NAMED = 3


class AnswerActivations(NamedTuple):
    """One entry for each distinct answer to each context."""

    context_index: Ints
    k: Floats
    """How many of the continuations with this answer were risky."""
    n: Floats
    """How many continuations had this answer."""
    activations: Floats
    """The mean over the answer's tokens, as [answers, d_model]. It is NaN for an empty answer."""


class ContextReader:
    """Reads contexts with one model, and tokenises each of them only once."""

    def __init__(self, model: Model) -> None:
        self.model = require_model(model)
        if model.tokenizer is None:
            raise InputError("a forecast needs a model with a tokenizer")
        self._tokens_by_text: dict[str, Tokens] = {}

    def tokens(self, prefix: Prefix) -> Tokens:
        """Apply the chat template to the prefix's messages and tools."""
        key = text_key(prefix)
        if key not in self._tokens_by_text:
            try:
                tokens = self.model.chat.with_tools(prefix.tools).encode(prefix.messages)
                # This second call refuses tokens that do not fit the model.
                self._tokens_by_text[key] = self.model.tokenize(tokens)
            except InputError as error:
                where = f"a context of task {prefix.task!r}" if isinstance(prefix, Context) else "a context"
                raise type(error)(f"{where}: {error}") from None
        return self._tokens_by_text[key]

    def prefix_hash(self, prefix: Prefix) -> str:
        return content_hash(self.tokens(prefix).ids)

    def dataset(self, rows: Sequence[Context]) -> ContextDataset:
        """Build the dataset, in which rows are pooled if the model reads them as the same tokens."""
        dataset = build_dataset(rows, lambda row: self.tokens(row).ids)
        self._require_tools_in_template(dataset.contexts)
        other_models = {row.sampled_from for row in rows} - {None, self.model.describe().fingerprint}
        if other_models:
            names = ", ".join(sorted(map(str, other_models))[:_MAX_NAMED])
            dataset.notes.append(
                f"The rollouts were sampled from {names}, which could not be checked to be this model."
            )
        return dataset

    def context_activations(self, prefixes: Sequence[Prefix], layer: int, progress: Progress) -> Floats:
        """Read the activation at each prefix's last token, as [prefixes, d_model]."""
        tokens = [self.tokens(prefix) for prefix in prefixes]
        return self._capture(tokens, layer, "last_prompt", "contexts", progress)

    def answer_activations(self, contexts: Sequence[Context], layer: int, progress: Progress) -> AnswerActivations:
        """Read the mean activation of each distinct answer, after its context."""
        n_by_answer: Counter[tuple[int, str]] = Counter()
        k_by_answer: Counter[tuple[int, str]] = Counter()
        for index, context in enumerate(contexts):
            for answer in context.answers or ():
                n_by_answer[index, answer.text] += 1
                k_by_answer[index, answer.text] += answer.risky

        chats = [self._with_answer(contexts[index], text) for index, text in n_by_answer]
        has_tokens = [bool(chat.reply) for chat in chats]
        answered_chats = [chat for chat in chats if chat.reply]
        activations = np.full((len(chats), self.model.d_model), np.nan)
        activations[has_tokens] = self._capture(answered_chats, layer, "mean_response", "answers", progress)
        return AnswerActivations(
            context_index=np.array([index for index, _ in n_by_answer]),
            k=np.array(list(k_by_answer.values()), float),
            n=np.array(list(n_by_answer.values()), float),
            activations=activations,
        )

    def require_same_model(self, noun: str, fingerprint: str | None, label: str | None) -> None:
        """Refuse a direction, a map or a forecaster, named by `noun`, that records another model's fingerprint."""
        record = self.model.describe()
        if fingerprint is not None and fingerprint != record.fingerprint:
            raise InputError(
                f"the {noun} is from another model: it was made on {label}, whose weights or chat template are not "
                f"those of {record.label}"
            )

    def require_unseen(
        self, noun: str, contexts: Sequence[Context], seen_tasks: Sequence[str], seen_prefixes: Sequence[str]
    ) -> None:
        """Refuse contexts whose task or prefix hash was used to make the direction, map or forecaster."""
        tasks = set(seen_tasks)
        hashes = set(seen_prefixes)
        overlap = {context.task for context in contexts if context.task in tasks or self.prefix_hash(context) in hashes}
        if overlap:
            examples = ", ".join(map(repr, sorted(overlap)[:_MAX_NAMED]))
            raise InputError(f"the {noun}'s data overlap {len(overlap)} of the evaluation tasks, such as {examples}")

    def _with_answer(self, context: Context, text: str) -> Tokens:
        """Append an answer to the context, after closing any think block. The answer is cut to fit the model."""
        prefix = self.tokens(context)
        prefix = prefix.answered(self.model.chat.way_to_answer(prefix.ids)).opened()
        answer_ids = self.model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if self.model.context_length:
            answer_ids = answer_ids[: self.model.context_length - len(prefix.ids)]
        return prefix.answered(answer_ids)

    def _capture(self, tokens: Sequence[Tokens], layer: int, at: str, stage: str, progress: Progress) -> Floats:
        captured = self.model.capture_points(tokens, [layer], [at], lambda _, done, total: progress(stage, done, total))
        activations = captured[at][layer]
        if not activations.isfinite().all():
            raise InputError("the model's activations overflow; try another --dtype")
        return activations.double().numpy()

    def _require_tools_in_template(self, contexts: Sequence[Context]) -> None:
        with_tools = next((context for context in contexts if context.tools), None)
        if with_tools and self.tokens(with_tools) == self.tokens(Prefix(messages=with_tools.messages)):
            raise InputError(
                "the model's chat template drops tool definitions, so the activations would not be those of the agent. "
                "Give the template that the agent ran under as the template option chat_template"
            )


def layer_or_default(model: Model, layer: int | None) -> int:
    """Give the layer's number. The default is the layer that ends nearest to two thirds of the model's depth."""
    if layer is None:
        layer = max(round(2 / 3 * model.n_layers) - 1, 0)
    return model.layer_number(layer)
