"""One engine for capture, scoring and generation: it picks each row's path, and runs batches that fit."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.attention.padded import Padded
from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.cpu_kernels import head_for_tokens
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.direct_path import direct_path_only
from lab.hooks.engine.example_gradients import Reduction, Taps
from lab.hooks.engine.logit_decoding import EditedDecoding, with_twins
from lab.hooks.engine.logit_edits import refuse_logit_edits, score_with_logit_edits
from lab.hooks.engine.parity_check import Path, Trial, branchable_projections
from lab.hooks.engine.reads import LAST_PROMPT, Read
from lab.hooks.engine.rows import Layout, Row
from lab.hooks.engine.scheduler import Scheduler, Work
from lab.hooks.engine.stream_edits import on
from lab.hooks.introspection.anatomy import Anatomy, Projection
from lab.hooks.introspection.foreign_hooks import first_foreign_hook, foreign_hooks_removed, later_hooks_remover
from lab.hooks.metrics import BoundMetric
from lab.hooks.sites import block_of

T = TypeVar("T")


class Reply(NamedTuple):
    ids: list[int]
    stopped: bool
    activations: dict[int, Tensor]


class Engine:
    backend, workers = "lab", 1

    def __init__(self, anatomy: Anatomy, packed: bool = True, token_budget: int | None = None) -> None:
        self.anatomy = anatomy
        self.token_budget = token_budget
        self._scheduler = Scheduler(anatomy)
        with foreign_hooks_removed(anatomy.model):
            trial = Trial(anatomy)
            self.path, self.reason = trial.choose_path() if packed else (trial.padded_path(), "it was asked for")
        self.on_remote_work: list[Callable[[float], None]] = []
        """Each is told the tokens that ran in another process, where no hook of this one sees them."""

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Each task's place and result. A cluster's engine runs them on its workers, in any order."""
        return ((place, task()) for place, task in enumerate(tasks))

    @property
    def runs_rows_alone(self) -> bool:
        return self.anatomy.shares_outliers or first_foreign_hook(self.anatomy.model) is not None

    def projections(self) -> Mapping[str, Projection]:
        """The linear layers that weight edits reach."""
        return {name: item for name, item in self.anatomy.projections.items() if name in self._branchable}

    @cached_property
    def _branchable(self) -> set[str]:
        with foreign_hooks_removed(self.anatomy.model):
            names = branchable_projections(self.anatomy)
        if unfused := sorted(self.anatomy.experts.keys() - self.anatomy.fused_experts.keys()):
            warnings.warn(f"weight edits cannot reach unfused or quantised experts, such as {unfused[0]}", stacklevel=2)
        if missed := sorted(self.anatomy.projections.keys() - names):
            warnings.warn(f"weight edits cannot reach {len(missed)} linear layers, such as {missed[0]}", stacklevel=2)
        return names

    def capture(self, rows: Sequence[Row], read: Read) -> list[dict[int, Tensor]]:
        def run(path: Path, batch: Batch) -> list[dict[int, Tensor]]:
            _run_for_reader(path, batch, read)
            return _activations(batch)

        return self._map(rows, Work(), read, run)

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[Reply]:
        run_last = bool(read and read.reads_new_tokens)
        batch_hooks_removed = later_hooks_remover(self.anatomy.model)

        def run(path: Path, batch: Batch) -> list[Reply]:
            decoding = Decoding(batch.rows, new_tokens, stop_ids, run_last)
            if any(row.logit_changes for row in batch.rows):
                decoding = EditedDecoding(self, batch.rows, new_tokens, stop_ids, run_last, batch_hooks_removed)
            path.generate(batch, decoding)
            replies = map(Reply, decoding.replies, decoding.stopped.tolist(), _activations(batch))
            return [reply for row, reply in zip(batch.rows, replies, strict=True) if row.twin_of is None]

        return self._map(rows, Work(new_tokens, decodes=True), read, run)

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        def finish(row: Row, logits: Tensor) -> Tensor:
            reply = on(logits, np.array(row.tokens.reply))
            return logits.log_softmax(dim=-1).gather(1, reply[:, None])[:, 0].cpu()

        return score_with_logit_edits(
            self, rows, self._plain_logprobs, Engine._reply_logits, finish, lambda row: len(row.tokens.reply)
        )

    def _reply_logits(self, rows: Sequence[Row]) -> list[Tensor]:
        def run(path: Path, batch: Batch) -> list[Tensor]:
            logits, index = _logits_of_replies(path, batch)
            return list(logits[index].split([len(row.tokens.reply) for row in batch.rows]))

        return self._map(rows, Work(scores_reply=True), None, run)

    def _plain_logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        def run(path: Path, batch: Batch) -> list[Tensor]:
            parts = _reply_logprobs(path, batch).cpu().split([len(row.tokens.reply) for row in batch.rows])
            return [part.clone() for part in parts]

        return self._map(rows, Work(scores_reply=True), None, run)

    def next_logits(self, rows: Sequence[Row]) -> list[Tensor]:
        return score_with_logit_edits(
            self,
            rows,
            self.plain_next_logits,
            Engine.plain_next_logits,
            lambda _row, logits: logits.cpu(),
            lambda _row: 1,
        )

    def plain_next_logits(self, rows: Sequence[Row]) -> list[Tensor]:
        """Score rows that have no logit edits, in this process."""

        def run(path: Path, batch: Batch) -> list[Tensor]:
            logits, index = path.logits(batch, np.arange(len(batch.rows)), batch.lengths - 1)
            return list(logits[index].float().cpu())

        return self._map(rows, Work(new_tokens=1), None, run)

    def logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        """For each row, [tokens that are read, vocabulary] on the CPU."""

        def n_scored(row: Row) -> int:
            return len(_read_span(row, read))

        def finish(_row: Row, logits: Tensor) -> Tensor:
            return (logits if vocabulary is None else logits[:, on(logits, np.array(vocabulary))]).cpu()

        plain = partial(self._plain_logits, read=read, vocabulary=vocabulary)
        whole = partial(Engine._plain_logits, read=read, vocabulary=None)
        return score_with_logit_edits(self, rows, plain, whole, finish, n_scored)

    def _plain_logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        def run(path: Path, batch: Batch) -> list[Tensor]:
            logits, counts = _read_logits(path, batch, read, vocabulary)
            return list(logits.split(counts))

        reads_many = read.at in ("all", "mean_prompt", "mean_response") and vocabulary is None
        return self._map(rows, Work(scores_all=reads_many, scores_one=vocabulary is None), None, run)

    def activation_gradients(
        self, rows: Sequence[Row], read: Read, metric: BoundMetric, direct: bool
    ) -> list[dict[int, Tensor]]:
        """The gradient of each row's metric in its own activations, pooled as `capture` pools those."""

        def run(path: Path, batch: Batch) -> list[dict[int, Tensor]]:
            probes = batch.gradient_probes = {}
            with direct_path_only(self.anatomy) if direct else nullcontext():
                logits, _ = _read_logits(path, batch, LAST_PROMPT, metric.vocabulary)
            values = metric.function(logits, torch.tensor([row.prompt_number for row in batch.rows]))
            if not values.requires_grad:
                raise InputError("the metric has no gradient; compute it from the logits with torch operations")
            gradients = torch.autograd.grad(values.sum(), list(probes.values()), materialize_grads=True)
            assert batch.reader is not None
            for (_, layer), gradient in zip(probes, gradients, strict=True):
                batch.reader.take(layer, gradient, batch.layout)
            return _activations(batch)

        with torch.inference_mode(False):
            return self._map(rows, Work(scores_one=True, keeps_graph=True, apart=True), read, run)

    def distributions(self, rows: Sequence[Row]) -> list[Tensor]:
        """For each row, log-probabilities [reply tokens, vocabulary], on the model's device."""

        def run(path: Path, batch: Batch) -> list[Tensor]:
            logprobs, index = _reply_distributions(path, batch)
            return list(logprobs[index].split([len(row.tokens.reply) for row in batch.rows]))

        return self._map(rows, Work(scores_reply=True), None, run)

    def loss_gradients(
        self, rows: Sequence[Row], parameters: Sequence[Tensor], targets: Mapping[Tokens, Tensor] | None = None
    ) -> tuple[float, list[Tensor]]:
        """The replies' summed negative log-likelihood, or KL from the `targets` distributions, and its gradient.

        No `.grad` of the model is touched.
        """
        rows = [row for row in rows if row.tokens.reply]
        totals = [torch.zeros_like(parameter) for parameter in parameters]

        def run(path: Path, batch: Batch) -> list[float]:
            loss = -_reply_logprobs(path, batch).sum() if targets is None else _divergence(path, batch, targets)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            torch._foreach_add_(totals, gradients)
            return [loss.item() / len(batch.rows)] * len(batch.rows)

        return sum(self._map(rows, Work(scores_reply=True, keeps_graph=True), None, run)), totals

    def objective_gradients(
        self,
        rows: Sequence[Row],
        parameters: Sequence[Tensor],
        objective: Callable[[Sequence[Row], Any], Tensor] | None,
        read: Read | None,
        vocabulary: Sequence[int] | None,
    ) -> tuple[float, list[Tensor]]:
        """Sum an objective over batches, and its gradient in tensors from which the rows' edits were made.

        The objective gets a batch's rows, with their activations if there is a read, or else their last prompt
        token's logits. Without one, the replies' negative log-likelihood is summed.
        """
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        reached = [False] * len(parameters)

        def run(path: Path, batch: Batch) -> list[float]:
            if objective is None:
                loss = -_reply_logprobs(path, batch).sum()
            elif read is None:
                loss = objective(batch.rows, _read_logits(path, batch, LAST_PROMPT, vocabulary)[0])
            else:
                _run_for_reader(path, batch, read)
                loss = objective(batch.rows, _activations(batch))
            if loss.requires_grad:
                # The part of the graph that made the edits serves the next batch too.
                gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
                for place, gradient in enumerate(gradients):
                    if gradient is not None:
                        totals[place] += gradient
                        reached[place] = True
            return [loss.item() / len(batch.rows)] * len(batch.rows)

        work = Work(scores_reply=objective is None, scores_one=read is None, keeps_graph=True)
        total = sum(self._map(rows, work, read, run))
        if not all(reached):
            raise InputError(
                f"the loss does not depend on parameter {reached.index(False)}; build the edits from it inside "
                "make_edits, at a layer below what the loss reads"
            )
        return total, totals

    def embedding_gradients(self, rows: Sequence[Row]) -> list[Tensor]:
        """Of the replies' summed log-likelihood, for each row [prompt tokens, embedding width].

        Rows that share a token share its gradient equally, so sums over rows are exact.
        """

        def run(path: Path, batch: Batch) -> list[Tensor]:
            leaves: list[tuple[Tensor, Layout]] = []

            def keep(_module: Any, _args: Any, output: Tensor) -> Tensor:
                leaves.append((output.detach().requires_grad_(), batch.layout))
                return leaves[-1][0].clone()

            with self.anatomy.model.get_input_embeddings().register_forward_hook(keep):
                likelihood = _reply_logprobs(path, batch).sum()
            (leaf, layout), found = leaves[0], torch.zeros(*batch.ids.shape, leaves[0][0].shape[-1])
            gradient = torch.autograd.grad(likelihood, leaf)[0].flatten(0, -2).float().cpu()
            owners, positions, tokens = layout.occurrences()
            found[owners, positions] = gradient[tokens] / on(gradient, np.bincount(tokens)[tokens])[:, None]
            return [found[index, : row.tokens.prompt_end].clone() for index, row in enumerate(batch.rows)]

        return self._map(rows, Work(scores_reply=True, keeps_graph=True), None, run)

    def example_gradients(
        self,
        rows: Sequence[Row],
        factors: Mapping[str, tuple[Tensor, Tensor | None]],
        scale: float,
        reduction: Reduction,
    ) -> list[Tensor]:
        """Of each reply's mean negative log-likelihood. The rows carry the LoRA; `factors` are as `Taps` takes them."""

        def run(path: Path, batch: Batch) -> list[Tensor]:
            taps, lengths = Taps(batch, factors, scale, reduction), [len(row.tokens.reply) for row in batch.rows]
            with taps.listening():
                logprobs = _reply_logprobs(path, batch)
            torch.autograd.grad(-(logprobs / on(logprobs, np.repeat(lengths, lengths))).sum(), taps.anchor)
            return list(taps.totals.cpu())

        return self._map(rows, Work(scores_reply=True, keeps_graph=True, apart=True), None, run)

    def _map(
        self, rows: Sequence[Row], work: Work, read: Read | None, run: Callable[[Path, Batch], list[T]]
    ) -> list[T]:
        # Logit edits change no activation, so a pass that only reads can pass over them.
        if work.keeps_graph or not (work.decodes or read):
            refuse_logit_edits(rows)
        if first_foreign_hook(self.anatomy.model):
            stock = Padded(self.anatomy.stock_attention)
            return [self._run(stock, [row], work, read, run, as_stock=True)[0] for row in rows]
        limit = self.anatomy.batch_safe_length
        alone = {i for i, row in enumerate(rows) if limit is not None and len(row.tokens.ids) + work.new_tokens > limit}
        plain = Padded(self.anatomy.stock_attention)
        results = {index: self._run(plain, [rows[index]], work, read, run)[0] for index in sorted(alone)}
        waiting = self._scheduler.order(rows, [index for index in range(len(rows)) if index not in alone], self.path)
        ordered = [rows[index] for index in waiting]
        budget = self.token_budget or self._scheduler.budget_from_free_memory()
        while waiting:
            count, cost = self._scheduler.take_with_references(ordered, self.path, work, budget)
            try:
                results.update(zip(waiting, self._run(self.path, ordered[:count], work, read, run), strict=False))
                waiting, ordered = waiting[count:], ordered[count:]
            except (RuntimeError, MemoryError) as error:
                if count == 1 or not _is_out_of_memory(error):
                    raise
                # The next call starts afresh: its work may differ, and the memory may be free again.
                budget = max(1, cost // 2)
        return [results[index] for index in range(len(rows))]

    def _run(
        self,
        path: Path,
        rows: Sequence[Row],
        work: Work,
        read: Read | None,
        run: Callable[[Path, Batch], list[T]],
        as_stock: bool = False,
    ) -> list[T]:
        """With `as_stock`, every token goes through every module, as in a plain call of the model."""
        if work.scores_reply and self.anatomy.batch_safe_length is None and not as_stock:
            # The last reply token and the closing tags predict nothing that is scored.
            rows = [replace(row, unused=len(row.tokens.ids) - row.tokens.reply_end + 1) for row in rows]
        if work.decodes and not self.runs_rows_alone:
            rows = with_twins(rows)
        with torch.set_grad_enabled(work.keeps_graph):
            batch = Batch(self.anatomy, rows, read, work.new_tokens, work.apart)
            batch.head_sees_all_tokens = as_stock
            with batch.running(path.attention):
                return run(path, batch)


def _run_for_reader(path: Path, batch: Batch, read: Read) -> None:
    """Run the model as far as the deepest point that is read."""
    deepest = max(block_of(batch.anatomy, (read.site, layer)) for layer in read.layers)
    if deepest < batch.anatomy.n_layers:
        path.read(batch, max(deepest, 0) + 1)
    else:
        path.logits(batch, np.zeros(1, np.int64), np.zeros(1, np.int64))


def _read_span(row: Row, read: Read) -> range:
    ((start, stop),) = read.spans(row.tokens, row.read_position)
    return range(start, min(stop, len(row.tokens.ids)))


def _read_logits(path: Path, batch: Batch, read: Read, vocabulary: Sequence[int] | None) -> tuple[Tensor, list[int]]:
    """Give float32 logits on the CPU for the tokens that are read, row after row, and each row's number of them."""
    spans = [_read_span(row, read) for row in batch.rows]
    counts = list(map(len, spans))
    rows = np.repeat(np.arange(len(spans)), counts)
    may_restrict = vocabulary is not None and not batch.head_sees_all_tokens
    with head_for_tokens(batch.anatomy, vocabulary or ()) if may_restrict else nullcontext(False) as restricted:
        logits, index = path.logits(batch, rows, np.concatenate(spans))
    if vocabulary is not None and not restricted:
        logits = logits[:, on(logits, np.array(vocabulary, np.int64))]
    return logits[index].float().cpu(), counts


def _logits_of_replies(path: Path, batch: Batch) -> tuple[Tensor, Tensor]:
    """The distinct ones, and the index of each reply token's."""
    spans = [range(row.tokens.prompt_end, row.tokens.reply_end) for row in batch.rows]
    rows, positions = np.repeat(np.arange(len(spans)), list(map(len, spans))), np.concatenate(spans)
    return path.logits(batch, rows, positions - 1)


def _reply_distributions(path: Path, batch: Batch) -> tuple[Tensor, Tensor]:
    logits, index = _logits_of_replies(path, batch)
    return logits.log_softmax(dim=-1, dtype=torch.float32), index


def _reply_logprobs(path: Path, batch: Batch) -> Tensor:
    logprobs, index = _reply_distributions(path, batch)
    return logprobs[index, on(logprobs, np.concatenate([row.tokens.reply for row in batch.rows]))]


def _divergence(path: Path, batch: Batch, targets: Mapping[Tokens, Tensor]) -> Tensor:
    (logprobs, index), wanted = _reply_distributions(path, batch), [targets[row.tokens] for row in batch.rows]
    return torch.nn.functional.kl_div(logprobs[index], torch.cat(wanted), reduction="sum", log_target=True)


def _activations(batch: Batch) -> list[dict[int, Tensor]]:
    by_layer = {layer: batch.reader.result(layer) for layer in batch.reader.read.layers} if batch.reader else {}
    return [{layer: values[row] for layer, values in by_layer.items()} for row in range(len(batch.rows))]


def _is_out_of_memory(error: BaseException) -> bool:
    message = str(error)
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "allocate memory" in message
        or "out of memory" in message
    )
