"""What `Model.logits`, `choices`, `measure` and `activation_gradients` compute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import indices
from lab.hooks.engine.reads import LAST_PROMPT, Read
from lab.hooks.engine.rows import Row
from lab.hooks.metrics import BoundMetric, Metric, bind_metric
from lab.hooks.sites import MIXED_VALUES, find_tap

if TYPE_CHECKING:
    from lab.hooks.model import Model

# A metric that reads the whole vocabulary gets its logits in parts of at most 256 MB.
_MAX_LOGITS_A_CALL = 2**26


def with_options(model: "Model", prompts: Sequence[Tokens], options: Any) -> list[list[Tokens]]:
    """Give each prompt followed by each of its options."""
    if isinstance(options, str) or not len(options):
        raise InputError("options is a list of texts, or one such list for each prompt")
    options_by_prompt = [options] * len(prompts) if isinstance(options[0], str) else options
    if len(options_by_prompt) != len(prompts) or len({len(texts) for texts in options_by_prompt}) > 1:
        raise InputError(f"each of the {len(prompts)} prompts needs its own list of options, all of one length")
    encoder = model.chat
    answered = []
    for prompt, texts in zip(prompts, options_by_prompt, strict=True):
        if isinstance(texts, str) or not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"every option must be text that is not empty, and these are {texts!r}")
        opened = prompt.opened()
        opened = opened.answered(encoder.way_to_answer(opened.ids)).opened()
        answered.append(model._inputs.tokenize([opened.answered(encoder.encode_within_text(text)) for text in texts]))
    return answered


def bound_with_index(model: "Model", metric: Metric, n_rows: int, index: Any) -> tuple[BoundMetric, Tensor]:
    """Check the metric, and give each row's prompt number."""
    numbers = list(range(n_rows)) if index is None else indices(index)
    if numbers is None or len(numbers) != n_rows or min(numbers, default=0) < 0:
        raise InputError(f"index must hold a prompt number for each of the {n_rows} rows")
    n_prompts = max(numbers, default=-1) + 1
    bound = bind_metric(metric, model.chat, model._anatomy.vocab_size, n_prompts, exact=index is None)
    return bound, torch.tensor(numbers, dtype=torch.int64)


def measure(model: "Model", rows: Sequence[Row], metric: BoundMetric, index: Tensor) -> Tensor:
    rows_a_call = _MAX_LOGITS_A_CALL // (len(metric.vocabulary or ()) or model._anatomy.vocab_size)
    values = [torch.empty(0)]
    for start in range(0, len(rows), rows_a_call):
        part = slice(start, start + rows_a_call)
        logits = torch.cat(model._engine.logits(rows[part], LAST_PROMPT, metric.vocabulary))
        values.append(metric.function(logits, index[part]).detach().float().cpu())
    return torch.cat(values)


def activation_gradients(
    model: "Model", rows: Sequence[Row], read: Read, metric: BoundMetric, index: Tensor, direct: bool
) -> list[dict[Any, Tensor]]:
    numbered = [replace(row, prompt_number=number) for row, number in zip(rows, index.tolist(), strict=True)]
    if read.site != "pattern":
        return model._engine.gradients.activation_gradients(numbered, read, metric, direct)

    # The fused kernels never form the pattern. But each head's output is pattern @ values, which gives its gradient.
    def everywhere(site: str) -> Read:
        shapes = tuple(find_tap(model._anatomy, site, layer).shape for layer in read.layers)
        return Read(read.layers, "all", site, shapes=shapes)

    gradients = model._engine.gradients.activation_gradients(numbered, everywhere(MIXED_VALUES), metric, direct)
    values = model._engine.capture(rows, everywhere("value"))
    return [
        {layer: _pattern_gradient(row_gradients[layer], row_values[layer], read, row) for layer in read.layers}
        for row, row_gradients, row_values in zip(rows, gradients, values, strict=True)
    ]


def _pattern_gradient(output_gradient: Tensor, values: Tensor, read: Read, row: Row) -> Tensor:
    ((start, stop),) = read.spans(row.tokens, row.read_position)
    values = values.repeat_interleave(output_gradient.shape[1] // values.shape[1], dim=1)
    gradient = torch.einsum("qhd,khd->hqk", output_gradient[start:stop], values[:stop])
    return gradient if read.at == "all" else gradient.mean(dim=1)
