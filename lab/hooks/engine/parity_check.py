"""Runs a model on a few short rows, to learn which path it can take and which of its layers can carry a branch."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.errors import InputError, first_line
from lab.hooks.attention.interface import Unpackable, noting_flash_obstacles
from lab.hooks.attention.kernels import flash_honours_windows
from lab.hooks.attention.packed import Packed
from lab.hooks.attention.padded import Padded
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.kernels.linear import faster_linear_layers
from lab.hooks.engine.rows import Row, StreamChange
from lab.hooks.introspection.anatomy import Anatomy
from lab.seeds import seeded_rng

ExecutionPath = Packed | Padded

# Two tokens take one prefill and one decoding step.
_NEW_TOKENS = 2
# These bound the relative error of the logits.
_HALF_PRECISION_TOLERANCE = 0.1
_CPU_TOLERANCE = 1e-4
# A GPU may be set to multiply float32 at a lower precision.
_GPU_TOLERANCE = 5e-3
# Any short length serves to see whether a layer gets every token.
_TOKENS_FOR_BRANCH_CHECK = 5


class _RecordingDecoding(Decoding):
    """Keeps the logits, and feeds a fixed token so that every path sees the same input."""

    def __init__(self, rows: Sequence[Row], fed_token: int) -> None:
        super().__init__(rows, _NEW_TOKENS, stop_ids=())
        self.logits: list[Tensor] = []
        self._fed_token = fed_token

    def choose(self, logits: Tensor) -> Tensor:
        self.logits.append(logits.float().cpu())
        return torch.full((len(logits),), self._fed_token)


class ParityCheck:
    """Compares a path's logits for a batch with those that each row gives alone under stock attention.

    The batch has a shared prefix, unequal lengths and edits.
    """

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._is_half_precision = anatomy.dtype.itemsize < 4
        # Special tokens lie at the two ends of a vocabulary, so these come from its second quarter.
        ids = seeded_rng("trial").integers(anatomy.vocab_size // 4, anatomy.vocab_size // 2 + 1, 8).tolist()
        self._long_row = Row.of_prompt(ids[:5])
        self._short_row = Row.of_prompt(ids[:2] + ids[5:6])
        """It shares a prefix with the long row."""
        self._edited_row = replace(self._long_row, stream=_halving_edits(anatomy.n_layers))
        self._other_long_row = Row.of_prompt(ids[3:])
        self._unrelated_rows = [self._short_row, Row.of_prompt(ids[6:])]

        self._flash_obstacles: set[str] = set()
        self._stock_path = Padded(anatomy.stock_attention)
        self._logits_alone: dict[Row, Tensor] = {}
        if self._expected([self._long_row, self._short_row, self._edited_row]).isnan().any():
            dtype = str(anatomy.dtype).removeprefix("torch.")
            raise InputError(f"the model gives NaN with no edit: its weights are damaged, or overflow in {dtype}")

    def choose_path(self) -> tuple[ExecutionPath, str]:
        """Give the fastest path that has the stock model's results, and the reason why it is that one."""
        if self._anatomy.shares_outliers:
            return self._stock_path, (
                "its 8-bit layers pick their outliers over a whole batch, so each row runs alone; "
                "load it in 4 bits or with llm_int8_threshold=0 to batch rows"
            )
        faults: list[str] = []
        fastest = Packed()
        fastest_fault = self._fault(fastest)
        if fastest_fault is None:
            return fastest, self._explain(fastest, faults, kernel_fault=None)

        # Without the faster kernels, a fault can only be the path's own.
        for path in self._packed_candidates():
            fault = self._fault(path)
            if fault is None:
                with_kernels = replace(path, fast_kernels=True)
                kernel_fault = fastest_fault if with_kernels == fastest else self._fault(with_kernels)
                chosen = path if kernel_fault else with_kernels
                return chosen, self._explain(chosen, faults, kernel_fault)
            faults.append(fault)

        padded, limits = self.padded_path()
        return padded, "; ".join([faults[-1], *limits])

    def padded_path(self) -> tuple[Padded, list[str]]:
        """Give the padded path with every saving that leaves the results as they are, and name those that it lacks."""
        fastest = replace(self._stock_path, fast_kernels=True, shares_rows=True)
        if self._fault(fastest) is None:
            return fastest, []

        path = self._stock_path
        limits = []
        if self._fault(path):
            path = replace(path, may_pad=False)
            if self._fault(path):
                return replace(path, may_batch=False), [
                    "even rows of equal length change each other, so each runs alone"
                ]
            limits.append("only rows of equal length share a batch")
        if self._fault(replace(path, shares_rows=True)):
            limits.append("its blocks cannot run on fewer rows, so rows share no work")
        else:
            path = replace(path, shares_rows=True)
        kernel_fault = self._fault(replace(path, fast_kernels=True))
        if kernel_fault:
            return path, [*limits, _without_kernels(kernel_fault)]
        return replace(path, fast_kernels=True), limits

    def _packed_candidates(self) -> list[Packed]:
        flash_settings = [True, False] if self._anatomy.device.type == "cuda" else [True]
        return [
            Packed(staged, use_flash, fast_kernels=False) for use_flash in flash_settings for staged in (True, False)
        ]

    def _explain(self, path: Packed, earlier_faults: Sequence[str], kernel_fault: str | None) -> str:
        reasons = ["packed rows match the stock model"]
        if not path.staged:
            reasons.append("its blocks cannot be skipped, so rows share prefixes only")
        if not path.use_flash:
            reasons.append(f"flash attention failed ({earlier_faults[0]}), so SDPA is used")
        if self._flash_obstacles:
            reasons.append(f"it never uses flash attention in layers that {' or '.join(sorted(self._flash_obstacles))}")
        if kernel_fault:
            reasons.append(_without_kernels(kernel_fault))
        return "; ".join(reasons)

    def _fault(self, path: ExecutionPath) -> str | None:
        """Say why the model cannot take this path, or return None if it can."""
        try:
            with noting_flash_obstacles(self._flash_obstacles):
                errors = [self._relative_error(path, rows) for rows in self._batches_for(path)]
            # An error of NaN fails this comparison too.
            if not all(error <= self._tolerance() for error in errors):
                return "its results in a batch differ from those of a row alone"
            if isinstance(path, Packed) and not self._keeps_rows_apart(path):
                return "it mixes tokens outside its attention"
            if isinstance(path, Packed) and not self._honours_window(path):
                return "its sliding window is not honoured"
        except Unpackable as refusal:
            return str(refusal)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:
            if "_MaskNote" in str(failure):
                return "it applies its attention mask itself"
            rows = "packed rows" if isinstance(path, Packed) else "a batch"
            return f"it fails on {rows} with {type(failure).__name__}: {first_line(failure)}"
        return None

    def _batches_for(self, path: ExecutionPath) -> list[list[Row]]:
        """Choose the batches that test a path."""
        if isinstance(path, Packed):
            return [[self._long_row, self._short_row, self._edited_row]]
        second_row = self._short_row if path.may_pad else self._other_long_row
        with_edits = [self._long_row, second_row, self._edited_row]
        sharing_every_block = [self._long_row, second_row, self._long_row]
        return [with_edits, sharing_every_block] if path.shares_rows else [with_edits]

    def _expected(self, rows: Sequence[Row]) -> Tensor:
        """Give the logits that each row has alone in the stock model."""
        for row in rows:
            if row not in self._logits_alone:
                self._logits_alone[row] = self._stock_logits(row)
        return torch.cat([self._logits_alone[row] for row in rows])

    def _stock_logits(self, row: Row) -> Tensor:
        """Give what `_logits` should for one row, from a single pass without a cache."""
        fed_ids = (*row.tokens.ids, _fed_token(self._anatomy))
        batch = Batch(self._anatomy, [replace(Row.of_prompt(fed_ids), stream=row.stream)])
        positions = np.arange(len(fed_ids))[-_NEW_TOKENS:]
        with torch.no_grad(), self._stock_path.running(batch):
            logits, _ = self._stock_path.logits(batch, np.zeros_like(positions), positions)
        return logits.float().cpu()[None]

    def _relative_error(self, path: ExecutionPath, rows: Sequence[Row]) -> float:
        expected = self._expected(rows)
        logits = self._logits(path, rows)
        errors = (logits - expected).norm(dim=-1).flatten()
        if self._is_half_precision and errors.isfinite().all():
            # Rounding can send one token to another expert, so the worst is left out. A real fault shows in more.
            errors = errors.sort().values[:-1]
        return float(errors.norm() / expected.norm())

    def _tolerance(self) -> float:
        if self._is_half_precision:
            return _HALF_PRECISION_TOLERANCE
        return _CPU_TOLERANCE if self._anatomy.device.type == "cpu" else _GPU_TOLERANCE

    def _keeps_rows_apart(self, path: Packed) -> bool:
        """Fill the first packed row with NaN, and see that the last stays finite. That shows even the smallest leak."""
        batch = Batch(self._anatomy, self._unrelated_rows)

        def poison_first_row(_module: nn.Module, _args: Any, embeddings: Tensor) -> Tensor:
            in_first_row = torch.from_numpy(batch.layout.rows == batch.layout.rows[0]).to(embeddings.device)
            return embeddings.masked_fill(in_first_row[:, None], torch.nan)

        with torch.no_grad(), path.running(batch):
            with self._anatomy.model.get_input_embeddings().register_forward_hook(poison_first_row):
                logits, index = path.logits(batch, np.arange(2), batch.lengths - 1)
            last_row = batch.layout.rows[-1]
            return bool(logits[index[last_row]].isfinite().all())

    def _honours_window(self, path: Packed) -> bool:
        """Check the flash kernel by itself, because our rows are too short to reach the edge of the model's window."""
        if not path.use_flash or "sliding_window" not in vars(self._anatomy.config):
            return True
        return flash_honours_windows(self._anatomy.device, self._anatomy.dtype)

    def _logits(self, path: ExecutionPath, rows: Sequence[Row]) -> Tensor:
        """Give [rows, new tokens, vocabulary]."""
        batch = Batch(self._anatomy, rows, new_tokens=_NEW_TOKENS)
        decoding = _RecordingDecoding(rows, _fed_token(self._anatomy))
        linear_layers = faster_linear_layers(self._anatomy, n_passes=0) if path.fast_kernels else nullcontext()
        with torch.no_grad(), linear_layers, path.running(batch):
            path.generate(batch, decoding)
        return torch.stack(decoding.logits, dim=1)


def _fed_token(anatomy: Anatomy) -> int:
    return anatomy.vocab_size // 2


def _halving_edits(n_layers: int) -> tuple[StreamChange, ...]:
    """Start stages at the last block and in the middle, where a block may need more than the residual stream."""
    layers = {max(n_layers - 2, 0), (n_layers - 1) // 2}
    edits = []
    for layer in layers:
        positions = slice(layer % 2 + 1, None)
        edits.append(StreamChange("halve", ("residual", layer), positions, effect=lambda: _halve))
    return tuple(edits)


def _halve(hidden: Tensor) -> Tensor:
    return hidden / 2


def _without_kernels(fault: str) -> str:
    return f"the faster kernels failed ({fault}), so the stock modules are used"


def branchable_projections(anatomy: Anatomy) -> set[str]:
    """Name the linear layers that the model calls once on all tokens. Others are routed to, or used as weights."""
    calls: dict[str, list[bool]] = {name: [] for name in anatomy.projections}

    def note_call(name: str, _module: nn.Module, args: Any, output: Any) -> None:
        sees_all_tokens = isinstance(output, Tensor) and output.shape[:-1].numel() == _TOKENS_FOR_BRANCH_CHECK
        calls[name].append(bool(args) and sees_all_tokens)

    with torch.no_grad(), anatomy.borrowed("eager"), ExitStack() as hooks:
        for name, projection in anatomy.projections.items():
            hooks.enter_context(projection.module.register_forward_hook(partial(note_call, name)))
        ids = torch.arange(_TOKENS_FOR_BRANCH_CHECK, device=anatomy.device)
        anatomy.model(input_ids=ids[None], use_cache=False)
    return {name for name, outcomes in calls.items() if outcomes == [True] and ".experts." not in name}
