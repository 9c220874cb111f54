"""Runs backward passes in the same batches as the engine's other work. They touch no `.grad` of the model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine import forward
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.gradients.direct_path import direct_path_only
from lab.hooks.engine.gradients.per_example import ExampleGradientHooks, Reduction
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.kernels.linear import running_user_code
from lab.hooks.engine.parity_check import ExecutionPath
from lab.hooks.engine.reads import LAST_PROMPT, Read
from lab.hooks.engine.rows import Layout, Row
from lab.hooks.engine.scheduler import Workload
from lab.hooks.metrics import BoundMetric

if TYPE_CHECKING:
    from lab.hooks.engine.local import LocalEngine


class GradientPasses:
    """Takes gradients with respect to activations, input embeddings, weights, or the tensors behind an edit."""

    def __init__(self, engine: "LocalEngine") -> None:
        self._engine = engine

    def activation_gradients(
        self, rows: Sequence[Row], read: Read, metric: BoundMetric, direct: bool
    ) -> list[dict[int, Tensor]]:
        """Give the gradient of each row's metric in its own activations, pooled as `capture` pools activations."""

        def run_batch(path: ExecutionPath, batch: Batch) -> list[dict[int, Tensor]]:
            batch.gradient_probes = {}
            with direct_path_only(batch.anatomy) if direct else nullcontext():
                logits = forward.read_logits(path, batch, LAST_PROMPT, metric.vocabulary)
            with running_user_code():
                values = metric.function(logits, torch.tensor([row.prompt_number for row in batch.rows]))
            if not values.requires_grad:
                raise InputError("the metric has no gradient; compute it from the logits with torch operations")

            probes = batch.gradient_probes
            gradients = torch.autograd.grad(values.sum(), list(probes.values()), materialize_grads=True)
            assert batch.reader is not None
            for (_site, layer), gradient in zip(probes, gradients, strict=True):
                batch.reader.take(layer, gradient, batch.layout)
            return batch.activations()

        work = Workload(scores_one=True, keeps_graph=True, separate_rows=True)
        with torch.inference_mode(False):
            return self._engine.run_in_batches(rows, work, run_batch, read)

    def loss_gradients(
        self, rows: Sequence[Row], parameters: Sequence[Tensor], targets: Mapping[Tokens, Tensor] | None = None
    ) -> tuple[float, list[Tensor]]:
        """Give the replies' summed negative log-likelihood, and its gradient in each parameter.

        With `targets`, which holds log-probabilities for each row's reply, the loss is KL(targets || model) instead.
        """
        sums = _GradientSums(parameters)

        def backpropagate(path: ExecutionPath, batch: Batch) -> Tensor:
            loss = _reply_loss(path, batch) if targets is None else _kl_divergence(path, batch, targets)
            sums.add(loss)
            return loss

        answered_rows = [row for row in rows if row.tokens.reply]
        work = Workload(scores_reply=True, keeps_graph=True, parameters=parameters)
        total = self._sum_losses(answered_rows, work, backpropagate)
        return total, sums.totals

    def objective_gradients(
        self,
        rows: Sequence[Row],
        parameters: Sequence[Tensor],
        objective: Callable[[Sequence[Row], Any], Tensor] | None,
        read: Read | None,
        vocabulary: Sequence[int] | None,
    ) -> tuple[float, list[Tensor]]:
        """Sum an objective over batches, and give its gradient in the tensors from which the rows' edits were made.

        The objective gets a batch's rows, with their activations if there is a read, or else with the logits of their
        last prompt tokens. Without an objective, the replies' negative log-likelihood is summed.
        """
        sums = _GradientSums(parameters)

        def batch_loss(path: ExecutionPath, batch: Batch) -> Tensor:
            if objective is None:
                return _reply_loss(path, batch)
            outputs: Tensor | list[dict[int, Tensor]]
            if read is None:
                outputs = forward.read_logits(path, batch, LAST_PROMPT, vocabulary)
            else:
                outputs = forward.read_activations(path, batch, read)
            with running_user_code():
                return objective(batch.rows, outputs)

        def backpropagate(path: ExecutionPath, batch: Batch) -> Tensor:
            loss = batch_loss(path, batch)
            if loss.requires_grad:
                # The part of the graph that made the edits serves the next batch too.
                sums.add(loss, retain_graph=True)
            return loss

        work = Workload(
            scores_reply=objective is None, scores_one=read is None, keeps_graph=True, parameters=parameters
        )
        total = self._sum_losses(rows, work, backpropagate, read)
        if sums.unreached:
            raise InputError(
                f"the loss does not depend on parameter {min(sums.unreached)}; build the edits from it inside "
                "make_edits, at a layer below what the loss reads"
            )
        return total, sums.totals

    def embedding_gradients(self, rows: Sequence[Row]) -> list[Tensor]:
        """Give the gradient of the replies' summed log-likelihood in each row's [prompt tokens, embedding width].

        Rows that share a token share its gradient equally, so sums over rows are exact.
        """
        return self._engine.run_in_batches(rows, Workload(scores_reply=True, keeps_graph=True), _embedding_gradients)

    def example_gradients(
        self,
        rows: Sequence[Row],
        factors: Mapping[str, tuple[Tensor, Tensor | None]],
        scale: float,
        reduction: Reduction,
    ) -> list[Tensor]:
        """Give each row's own LoRA gradient of its reply's mean negative log-likelihood, after `reduction`.

        The rows carry the LoRA as an edit. `ExampleGradientHooks` describes `factors` and `scale`.
        """

        def run_batch(path: ExecutionPath, batch: Batch) -> list[Tensor]:
            hooks = ExampleGradientHooks(batch, factors, scale, reduction)
            with hooks.attached():
                logprobs = forward.reply_logprobs(path, batch)
            lengths = [len(row.tokens.reply) for row in batch.rows]
            reply_length_by_token = to_device_of(logprobs, np.repeat(lengths, lengths))
            loss = -(logprobs / reply_length_by_token).sum()
            torch.autograd.grad(loss, hooks.anchor)
            return list(hooks.totals.cpu())

        return self._engine.run_in_batches(
            rows, Workload(scores_reply=True, keeps_graph=True, separate_rows=True), run_batch
        )

    def _sum_losses(
        self,
        rows: Sequence[Row],
        work: Workload,
        loss_of: Callable[[ExecutionPath, Batch], Tensor],
        read: Read | None = None,
    ) -> float:
        def run_batch(path: ExecutionPath, batch: Batch) -> list[float]:
            # The engine wants a result for each row, so the rows share their batch's loss equally.
            share = loss_of(path, batch).item() / len(batch.rows)
            return [share] * len(batch.rows)

        return sum(self._engine.run_in_batches(rows, work, run_batch, read))


class _GradientSums:
    """Adds up the parameters' gradients over batches."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.totals = [torch.zeros_like(parameter) for parameter in parameters]
        self.unreached = set(range(len(parameters)))
        """The indices of the parameters on which no loss has depended so far."""

    def add(self, loss: Tensor, retain_graph: bool = False) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, retain_graph=retain_graph, allow_unused=True)
        reached = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if reached:
            torch._foreach_add_([self.totals[index] for index in reached], [gradients[index] for index in reached])
        self.unreached.difference_update(reached)


def _reply_loss(path: ExecutionPath, batch: Batch) -> Tensor:
    return -forward.reply_logprobs(path, batch).sum()


def _kl_divergence(path: ExecutionPath, batch: Batch, targets: Mapping[Tokens, Tensor]) -> Tensor:
    logprobs = forward.reply_distributions(path, batch)
    target_logprobs = torch.cat([targets[row.tokens] for row in batch.rows])
    return F.kl_div(logprobs, target_logprobs, reduction="sum", log_target=True)


def _embedding_gradients(path: ExecutionPath, batch: Batch) -> list[Tensor]:
    passes: list[tuple[Tensor, Layout]] = []

    def make_leaf(_module: Any, _args: Any, output: Tensor) -> Tensor:
        leaf = output.detach().requires_grad_()
        passes.append((leaf, batch.layout))
        # Some models scale their embeddings in place, which autograd forbids for a leaf.
        return leaf.clone()

    with batch.anatomy.model.get_input_embeddings().register_forward_hook(make_leaf):
        log_likelihood = forward.reply_logprobs(path, batch).sum()
    # Later stages of the packed path embed the tokens again, but discard the result.
    embeddings, layout = passes[0]
    by_token = torch.autograd.grad(log_likelihood, embeddings)[0].flatten(0, -2).float().cpu()

    rows, positions, tokens = layout.occurrences()
    n_sharing_rows = to_device_of(by_token, np.bincount(tokens)[tokens])
    by_row = torch.zeros(*batch.ids.shape, embeddings.shape[-1])
    by_row[rows, positions] = by_token[tokens] / n_sharing_rows[:, None]
    return [by_row[index, : row.tokens.prompt_end].clone() for index, row in enumerate(batch.rows)]
