"""Runs a model on a few short rows, to learn which path it can take and which of its layers can carry a branch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.errors import InputError, first_line
from lab.hooks.attention.interface import Unpackable
from lab.hooks.attention.kernels import flash_honours_windows
from lab.hooks.attention.packed import Packed
from lab.hooks.attention.padded import Padded
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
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

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(rows, _NEW_TOKENS, stop_ids=())
        self.logits: list[Tensor] = []

    def choose(self, logits: Tensor) -> Tensor:
        self.logits.append(logits.float().cpu())
        return torch.full((len(logits),), logits.shape[1] // 2)


class ParityCheck:
    """Compares a path's logits for a batch with those that each row gives alone under stock attention.

    The batch has a shared prefix, unequal lengths and edits.
    """

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._is_half_precision = anatomy.dtype.itemsize < 4
        # Special tokens lie at the two ends of a vocabulary, so these come from its second quarter.
        ids = seeded_rng("trial").integers(anatomy.vocab_size // 4, anatomy.vocab_size // 2 + 1, 8).tolist()
        long_row = Row.of_prompt(ids[:5])
        row_with_shared_prefix = Row.of_prompt(ids[:2] + ids[5:6])
        edited_row = replace(long_row, stream=_halving_edits(anatomy.n_layers))
        self._rows = [long_row, row_with_shared_prefix, edited_row]
        self._unrelated_rows = [row_with_shared_prefix, Row.of_prompt(ids[6:])]

        self._stock_path = Padded(anatomy.stock_attention)
        self._expected = torch.cat([self._logits(self._stock_path, [row]) for row in self._rows])
        if self._expected.isnan().any():
            dtype = str(anatomy.dtype).removeprefix("torch.")
            raise InputError(f"the model gives NaN with no edit: its weights are damaged, or overflow in {dtype}")

    def choose_path(self) -> tuple[ExecutionPath, str]:
        """Give the fastest path that has the stock model's results, and the reason why it is that one."""
        if self._anatomy.shares_outliers:
            return self._stock_path, (
                "its 8-bit layers pick their outliers over a whole batch, so each row runs alone; "
                "load it in 4 bits or with llm_int8_threshold=0 to batch rows"
            )
        candidates = [Packed(staged=True), Packed(staged=False)]
        if self._anatomy.device.type == "cuda":
            candidates += [Packed(staged=True, use_flash=False), Packed(staged=False, use_flash=False)]
        faults: list[str] = []
        for path in candidates:
            fault = self._fault(path)
            if fault is None:
                return path, _explain(path, faults)
            faults.append(fault)

        padded = self.padded_path()
        if padded.may_pad:
            return padded, faults[-1]
        return padded, f"{faults[-1]}; only rows of equal length share a batch"

    def padded_path(self) -> Padded:
        """Give the padded path, which pads only if that leaves the results as they are."""
        return replace(self._stock_path, may_pad=self._fault(self._stock_path) is None)

    def _fault(self, path: ExecutionPath) -> str | None:
        """Say why the model cannot take this path, or return None if it can."""
        try:
            # An error of NaN fails this comparison too.
            matches = self._relative_error(self._logits(path, self._rows)) <= self._tolerance()
            if not matches:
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
            return f"it fails on packed rows with {type(failure).__name__}: {first_line(failure)}"
        return None

    def _relative_error(self, logits: Tensor) -> float:
        errors = (logits - self._expected).norm(dim=-1).flatten()
        if self._is_half_precision and errors.isfinite().all():
            # Rounding can send one token to another expert, so the worst is left out. A real fault shows in more.
            errors = errors.sort().values[:-1]
        return float(errors.norm() / self._expected.norm())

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

        with torch.no_grad(), batch.running(path.attention):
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
        decoding = _RecordingDecoding(rows)
        with torch.no_grad(), batch.running(path.attention):
            path.generate(batch, decoding)
        return torch.stack(decoding.logits, dim=1)


def _halving_edits(n_layers: int) -> tuple[StreamChange, ...]:
    """Start stages at the last block and in the middle, where a block may need more than the residual stream."""
    layers = {max(n_layers - 2, 0), (n_layers - 1) // 2}
    edits = []
    for layer in layers:
        positions = slice(layer % 2 + 1, None)
        edits.append(StreamChange("halve", ("residual", layer), positions, transform=lambda hidden, _: hidden / 2))
    return tuple(edits)


def _explain(path: Packed, earlier_faults: Sequence[str]) -> str:
    reasons = ["packed rows match the stock model"]
    if not path.staged:
        reasons.append("its blocks cannot be skipped, so rows share prefixes only")
    if not path.use_flash:
        reasons.append(f"flash attention failed ({earlier_faults[0]}), so SDPA is used")
    return "; ".join(reasons)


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
