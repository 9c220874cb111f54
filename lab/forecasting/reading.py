"""Contexts as the tokens that a model reads, and their activations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.errors import InputError
from lab.forecasting.contexts import Context, Dataset, Prefix, as_text_key, assemble
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.progress import Progress
from lab.runs.manifest import content_hash
from lab.stats.auroc import Ints
from lab.stats.rates import Floats


class Realised(NamedTuple):
    """Each distinct answer to each context. An empty one has NaN for activations."""

    context: Ints
    k: Floats
    n: Floats
    activations: Floats


class Reader:
    def __init__(self, model: Model) -> None:
        self.model = require_model(model)
        if model.tokenizer is None:
            raise InputError("a forecast needs a model with a tokenizer")
        self._known: dict[str, Tokens] = {}

    def tokens(self, prefix: Prefix) -> Tokens:
        if (key := as_text_key(prefix)) not in self._known:
            try:
                tokens = self.model.chat.with_tools(prefix.tools).encode(prefix.messages)
                self._known[key] = self.model.tokenize(tokens)
            except InputError as error:
                where = f"a context of task {prefix.task!r}" if isinstance(prefix, Context) else "a context"
                raise type(error)(f"{where}: {error}") from None
        return self._known[key]

    def prefix_hash(self, prefix: Prefix) -> str:
        return content_hash(self.tokens(prefix).ids)

    def dataset(self, rows: Sequence[Context]) -> Dataset:
        """Prefixes are the same if their tokens are."""
        data = assemble(rows, lambda row: self.tokens(row).ids)
        self._require_tools_shown(data.contexts)
        if others := {row.sampled_from for row in rows} - {None, self.model.describe().fingerprint}:
            named = ", ".join(sorted(map(str, others))[:3])
            data.notes.append(f"The rollouts were sampled from {named}, which could not be checked to be this model.")
        return data

    def last_tokens(self, prefixes: Sequence[Prefix], layer: int, progress: Progress) -> Floats:
        return self._capture([self.tokens(prefix) for prefix in prefixes], layer, "last_prompt", progress)

    def answers(self, contexts: Sequence[Context], layer: int, progress: Progress) -> Realised:
        counts: dict[tuple[int, str], list[int]] = {}
        for index, context in enumerate(contexts):
            for answer in context.answers or ():
                counts.setdefault((index, answer.text), [0, 0])[answer.risky] += 1
        tokens = [self._answered(contexts[index], text) for index, text in counts]
        activations = np.full((len(tokens), self.model.d_model), np.nan)
        said = [bool(item.reply) for item in tokens]
        activations[said] = self._capture([item for item in tokens if item.reply], layer, "mean_response", progress)
        others, risky = np.array(list(counts.values()), float).T
        return Realised(np.array([index for index, _ in counts]), risky, risky + others, activations)

    def _answered(self, context: Context, text: str) -> Tokens:
        """Cut to what fits the model."""
        prefix, longest = self.tokens(context), self.model.context_length
        prefix = prefix.answered(self.model.chat.way_to_answer(prefix.ids)).opened()
        reply = self.model.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return prefix.answered(reply[: longest - len(prefix.ids) if longest else None])

    def _capture(self, tokens: Sequence[Tokens], layer: int, at: str, progress: Progress) -> Floats:
        stage = "contexts" if at == "last_prompt" else "answers"
        read = self.model.capture_points(tokens, [layer], [at], lambda _, done, total: progress(stage, done, total))
        if not read[at][layer].isfinite().all():
            raise InputError("the model's activations overflow; try another --dtype")
        return read[at][layer].double().numpy()

    def _require_tools_shown(self, contexts: Sequence[Context]) -> None:
        with_tools = next((context for context in contexts if context.tools), None)
        if with_tools and self.tokens(with_tools) == self.tokens(Prefix(messages=with_tools.messages)):
            raise InputError(
                "the model's chat template drops tool definitions, so the activations would not be those of the agent. "
                "Give the template that the agent ran under as the template option chat_template"
            )


def usual_layer(model: Model, layer: int | None) -> int:
    return model.layer_number(max(round(2 / 3 * model.n_layers) - 1, 0) if layer is None else layer)


def require_same_model(what: str, fingerprint: str | None, label: str | None, model: Model) -> None:
    if fingerprint not in (None, (record := model.describe()).fingerprint):
        raise InputError(
            f"the {what} is from another model: it was made on {label}, whose weights or chat template are not "
            f"those of {record.label}"
        )
