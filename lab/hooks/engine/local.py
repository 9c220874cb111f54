"""The engine that runs in this process. It cuts rows into batches that fit, and runs each batch on a path."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.hooks.attention.padded import Padded
from lab.hooks.engine import forward
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.edits.logit_decoding import EditedDecoding, with_twins
from lab.hooks.engine.edits.logits import refuse_logit_edits, score_with_logit_edits
from lab.hooks.engine.gradients.passes import GradientPasses
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.kernels.linear import faster_linear_layers
from lab.hooks.engine.parity_check import ExecutionPath, ParityCheck, branchable_projections
from lab.hooks.engine.protocol import Engine, RawReply
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Row
from lab.hooks.engine.scheduler import Scheduler, Workload, estimate_cpu_passes
from lab.hooks.introspection.anatomy import Anatomy, Projection
from lab.hooks.introspection.foreign_hooks import first_foreign_hook, foreign_hooks_removed, later_hooks_remover

T = TypeVar("T")
RunBatch = Callable[[ExecutionPath, Batch], list[T]]
"""Runs one batch, whose hooks are in place, and returns one result for each of its rows."""


class LocalEngine(Engine):
    """Runs rows on this process's copy of the model. `Engine` describes the methods that all engines share."""

    backend = "lab"

    def __init__(self, anatomy: Anatomy, packed: bool = True, token_budget: int | None = None) -> None:
        """Choose the model's path, by running a few short rows. Free memory sets the default `token_budget`."""
        self.anatomy = anatomy
        self.token_budget = token_budget
        self.on_remote_work = []
        self._scheduler = Scheduler(anatomy)
        self._may_pack = packed
        self._choose_path()

    def _choose_path(self) -> None:
        with foreign_hooks_removed(self.anatomy.model):
            check = ParityCheck(self.anatomy)
            if self._may_pack:
                self.path, self.reason = check.choose_path()
            else:
                self.path, _ = check.padded_path()
                self.reason = "it was asked for"
        self._checked_on = self.anatomy.device.type
        if torch.is_autocast_enabled(self._checked_on):
            # The faster kernels do not run under autocast, so the check has not seen them.
            self.path = replace(self.path, fast_kernels=False)

    @property
    def local(self) -> "LocalEngine":
        return self

    @property
    def gradients(self) -> GradientPasses:
        # Storing this would make a reference cycle, and a deleted model would keep its GPU memory until a collection.
        return GradientPasses(self)

    @property
    def workers(self) -> int:
        return 1

    @property
    def runs_rows_alone(self) -> bool:
        """Whether a row's result would depend on its batch, because of the model or of the user's own hooks."""
        mixes_rows = self.anatomy.shares_outliers or (isinstance(self.path, Padded) and not self.path.may_batch)
        return mixes_rows or first_foreign_hook(self.anatomy.model) is not None

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        return ((index, task()) for index, task in enumerate(tasks))

    def capture(self, rows: Sequence[Row], read: Read) -> list[dict[int, Tensor]]:
        return self.run_in_batches(rows, Workload(), partial(forward.read_activations, read=read), read)

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[RawReply]:
        run_last = bool(read and read.reads_new_tokens)
        batch_hooks_removed = later_hooks_remover(self.anatomy.model)

        def run_batch(path: ExecutionPath, batch: Batch) -> list[RawReply]:
            decoding: Decoding
            if any(row.logit_changes for row in batch.rows):
                decoding = EditedDecoding(self, batch.rows, new_tokens, stop_ids, run_last, batch_hooks_removed)
            else:
                decoding = Decoding(batch.rows, new_tokens, stop_ids, run_last)
            path.generate(batch, decoding)
            replies = map(RawReply, decoding.replies, decoding.stopped.tolist(), batch.activations())
            return [reply for row, reply in zip(batch.rows, replies, strict=True) if row.twin_of is None]

        return self.run_in_batches(rows, Workload(new_tokens, decodes=True), run_batch, read)

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        def logprobs_from_logits(row: Row, logits: Tensor) -> Tensor:
            reply_ids = to_device_of(logits, np.array(row.tokens.reply))
            return logits.log_softmax(dim=-1).gather(1, reply_ids[:, None])[:, 0].cpu()

        return score_with_logit_edits(
            self,
            rows,
            score_plain=self._plain_logprobs,
            score_logits=LocalEngine._reply_logits,
            finish=logprobs_from_logits,
            n_scored=lambda row: len(row.tokens.reply),
        )

    def logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        def keep_vocabulary(_row: Row, logits: Tensor) -> Tensor:
            if vocabulary is not None:
                logits = logits[:, to_device_of(logits, np.array(vocabulary))]
            return logits.cpu()

        return score_with_logit_edits(
            self,
            rows,
            score_plain=partial(self._plain_logits, read=read, vocabulary=vocabulary),
            score_logits=partial(LocalEngine._plain_logits, read=read, vocabulary=None),
            finish=keep_vocabulary,
            n_scored=lambda row: len(forward.positions_read(row, read)),
        )

    def distributions(self, rows: Sequence[Row]) -> list[Tensor]:
        """Give each row's log-probabilities [reply tokens, vocabulary], on the model's device."""

        def run_batch(path: ExecutionPath, batch: Batch) -> list[Tensor]:
            return forward.split_by_reply(forward.reply_distributions(path, batch), batch)

        return self.run_in_batches(rows, Workload(scores_reply=True), run_batch)

    def projections(self) -> Mapping[str, Projection]:
        """List the linear layers that weight edits reach."""
        return {name: item for name, item in self.anatomy.projections.items() if name in self._branchable}

    def run_in_batches(
        self, rows: Sequence[Row], work: Workload, run_batch: RunBatch[T], read: Read | None = None
    ) -> list[T]:
        """Cut the rows into batches, call `run_batch` on each, and give the results in the rows' order."""
        # Logit edits change no activation, so a pass that only reads can ignore them.
        if work.keeps_graph or not (work.decodes or read):
            refuse_logit_edits(rows)

        if self.anatomy.device.type != self._checked_on:
            self._choose_path()  # The user has moved the model, and the new device has other kernels.

        stock_path = Padded(self.anatomy.stock_attention)
        if first_foreign_hook(self.anatomy.model):
            return [self._run(stock_path, [row], work, run_batch, read, as_stock=True)[0] for row in rows]

        results: dict[int, T] = {}
        safe_length = self.anatomy.batch_safe_length
        for index, row in enumerate(rows):
            if safe_length is not None and len(row.tokens.ids) + work.new_tokens > safe_length:
                results[index] = self._run(stock_path, [row], work, run_batch, read)[0]

        batchable = [index for index in range(len(rows)) if index not in results]
        order = self._scheduler.order(rows, batchable, self.path)
        ordered_rows = [rows[index] for index in order]
        n_passes = estimate_cpu_passes(ordered_rows, work)
        with faster_linear_layers(self.anatomy, n_passes, work.parameters) if self.path.fast_kernels else nullcontext():
            ordered_results = self._run_within_budget(ordered_rows, work, run_batch, read)
        results.update(zip(order, ordered_results, strict=True))
        return [results[index] for index in range(len(rows))]

    def _run_within_budget(
        self, waiting: list[Row], work: Workload, run_batch: RunBatch[T], read: Read | None
    ) -> list[T]:
        """Run the rows in their order. After an out-of-memory error, try again with batches of half the cost."""
        budget = self.token_budget or self._scheduler.budget_from_free_memory()
        results: list[T] = []
        while waiting:
            n_rows, cost = self._scheduler.take_with_references(waiting, self.path, work, budget)
            try:
                results += self._run(self.path, waiting[:n_rows], work, run_batch, read)
                waiting = waiting[n_rows:]
            except (RuntimeError, MemoryError) as error:
                if n_rows == 1 or not _is_out_of_memory(error):
                    raise
                # Only this call keeps the smaller budget. The next may do other work, or find the memory free again.
                budget = max(1, cost // 2)
        return results

    def _run(
        self,
        path: ExecutionPath,
        rows: Sequence[Row],
        work: Workload,
        run_batch: RunBatch[T],
        read: Read | None,
        as_stock: bool = False,
    ) -> list[T]:
        """Run one batch. With `as_stock`, every token goes through every module, as in a plain call of the model."""
        if work.scores_reply and self.anatomy.batch_safe_length is None and not as_stock:
            # The last reply token and the closing tags predict nothing that is scored.
            rows = [replace(row, n_skipped=len(row.tokens.ids) - row.tokens.reply_end + 1) for row in rows]
        if work.decodes and not self.runs_rows_alone:
            rows = with_twins(rows)
        with torch.set_grad_enabled(work.keeps_graph):
            batch = Batch(self.anatomy, rows, read, work.new_tokens, work.separate_rows)
            batch.head_sees_all_tokens = as_stock
            with path.running(batch):
                return run_batch(path, batch)

    def _plain_logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        def run_batch(path: ExecutionPath, batch: Batch) -> list[Tensor]:
            by_row = forward.split_by_reply(forward.reply_logprobs(path, batch).cpu(), batch)
            return [logprobs.clone() for logprobs in by_row]

        return self.run_in_batches(rows, Workload(scores_reply=True), run_batch)

    def _reply_logits(self, rows: Sequence[Row]) -> list[Tensor]:
        def run_batch(path: ExecutionPath, batch: Batch) -> list[Tensor]:
            return forward.split_by_reply(forward.reply_logits(path, batch), batch)

        return self.run_in_batches(rows, Workload(scores_reply=True), run_batch)

    def _plain_logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        def run_batch(path: ExecutionPath, batch: Batch) -> list[Tensor]:
            logits = forward.read_logits(path, batch, read, vocabulary)
            return list(logits.split([len(forward.positions_read(row, read)) for row in batch.rows]))

        whole_vocabulary = vocabulary is None
        reads_many = read.at in ("all", "mean_prompt", "mean_response")
        work = Workload(scores_all=whole_vocabulary and reads_many, scores_one=whole_vocabulary)
        return self.run_in_batches(rows, work, run_batch)

    @cached_property
    def _branchable(self) -> set[str]:
        with foreign_hooks_removed(self.anatomy.model):
            names = branchable_projections(self.anatomy)
        unfused = sorted(self.anatomy.experts.keys() - self.anatomy.fused_experts.keys())
        if unfused:
            warnings.warn(f"weight edits cannot reach unfused or quantised experts, such as {unfused[0]}", stacklevel=2)
        missed = sorted(self.anatomy.projections.keys() - names)
        if missed:
            warnings.warn(f"weight edits cannot reach {len(missed)} linear layers, such as {missed[0]}", stacklevel=2)
        return names


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return "allocate memory" in str(error) or "out of memory" in str(error)
