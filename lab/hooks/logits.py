"""The steps behind `Model.choices`, `Model.measure` and `Model.activation_gradients`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.binding.read_plans import read_all_tokens
from lab.hooks.chat.tokens import ChatEncoder, Tokens
from lab.hooks.checks import indices
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.reads import LAST_PROMPT, Read
from lab.hooks.engine.rows import Row
from lab.hooks.metrics import BoundMetric, Metric, bind_metric
from lab.hooks.sites import MIXED_VALUES

# A metric that reads the whole vocabulary gets its logits in parts of at most 256 MB.
_MAX_LOGITS_PER_CALL = 2**26


def with_options(encoder: ChatEncoder, prompts: Sequence[Tokens], options: Any) -> list[list[Tokens]]:
    """Return, for each prompt, a copy of it for each option, with that option as the reply."""
    if isinstance(options, str) or not len(options):
        raise InputError("options is a list of texts, or one such list for each prompt")
    options_by_prompt = [options] * len(prompts) if isinstance(options[0], str) else options
    lengths = {len(texts) for texts in options_by_prompt}
    if len(options_by_prompt) != len(prompts) or len(lengths) > 1:
        raise InputError(f"each of the {len(prompts)} prompts needs its own list of options, all of one length")

    answered = []
    for prompt, texts in zip(prompts, options_by_prompt, strict=True):
        if isinstance(texts, str) or not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"every option must be text that is not empty, and these are {texts!r}")
        prefilled = prompt.opened()
        # A thinking model's think block is closed first, so that the options are scored as its answer.
        before_answer = prefilled.answered(encoder.way_to_answer(prefilled.ids)).opened()
        answered.append([before_answer.answered(encoder.encode_within_text(text)) for text in texts])
    return answered


def bind_metric_to_rows(
    metric: Metric, encoder: ChatEncoder, vocab_size: int, n_rows: int, index: Any
) -> tuple[BoundMetric, list[int]]:
    """Check a call's `metric` and `index`, and return the metric and each row's prompt number."""
    prompt_numbers = list(range(n_rows)) if index is None else indices(index)
    if prompt_numbers is None or len(prompt_numbers) != n_rows or min(prompt_numbers, default=0) < 0:
        raise InputError(f"index must hold a prompt number for each of the {n_rows} rows")
    n_prompts = max(prompt_numbers, default=-1) + 1
    # A call with `index` may be one part of a sweep, and so lack the last prompts.
    bound_metric = bind_metric(metric, encoder, vocab_size, n_prompts, allow_extra_tokens=index is not None)
    return bound_metric, prompt_numbers


def measure(engine: Engine, rows: Sequence[Row], metric: BoundMetric, prompt_numbers: Sequence[int]) -> Tensor:
    """Evaluate the metric on each row."""
    logits_per_row = len(metric.vocabulary) if metric.vocabulary else engine.local.anatomy.vocab_size
    rows_per_call = _MAX_LOGITS_PER_CALL // logits_per_row
    values = [torch.empty(0)]
    for start in range(0, len(rows), rows_per_call):
        part = slice(start, start + rows_per_call)
        logits = torch.cat(engine.logits(rows[part], LAST_PROMPT, metric.vocabulary))
        part_values = metric.function(logits, torch.tensor(prompt_numbers[part], dtype=torch.int64))
        values.append(part_values.detach().float().cpu())
    return torch.cat(values)


def activation_gradients(
    engine: Engine, rows: Sequence[Row], read: Read, metric: BoundMetric, prompt_numbers: Sequence[int], direct: bool
) -> list[dict[Any, Tensor]]:
    """Return, for each row and layer, the gradient of the row's metric in the activations that `read` names."""
    numbered_rows = [replace(row, prompt_number=number) for row, number in zip(rows, prompt_numbers, strict=True)]
    if read.site != "pattern":
        return engine.gradients.activation_gradients(numbered_rows, read, metric, direct)

    # The fused kernels never form the pattern, so its gradient is worked out from that of the heads' outputs.
    anatomy = engine.local.anatomy
    read_outputs = read_all_tokens(anatomy, read.layers, MIXED_VALUES)
    output_gradients = engine.gradients.activation_gradients(numbered_rows, read_outputs, metric, direct)
    values = engine.capture(rows, read_all_tokens(anatomy, read.layers, "value"))
    return [
        {layer: _pattern_gradient(row_gradients[layer], row_values[layer], read, row) for layer in read.layers}
        for row, row_gradients, row_values in zip(rows, output_gradients, values, strict=True)
    ]


def _pattern_gradient(output_gradient: Tensor, values: Tensor, read: Read, row: Row) -> Tensor:
    """Apply the chain rule to `output = pattern @ values`. Both arguments are [tokens, heads, head size]."""
    start, stop = read.spans(row.tokens, row.read_position)[0]
    queries_per_value_head = output_gradient.shape[1] // values.shape[1]
    values = values.repeat_interleave(queries_per_value_head, dim=1)
    gradient = torch.einsum("qhd,khd->hqk", output_gradient[start:stop], values[:stop])
    return gradient if read.at == "all" else gradient.mean(dim=1)
