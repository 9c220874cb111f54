"""Tries a model on a few short rows to learn which path it can take, and which of its layers can carry a branch."""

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
from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.rows import Row, StreamChange
from lab.hooks.introspection.anatomy import Anatomy
from lab.seeds import stream

Path = Packed | Padded


class _Recording(Decoding):
    """Feeds a fixed token and keeps the logits."""

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(rows, new_tokens=2, stop_ids=())
        self.logits: list[Tensor] = []

    def choose(self, logits: Tensor) -> Tensor:
        self.logits.append(logits.float().cpu())
        return torch.full((len(logits),), logits.shape[1] // 2)


class ParityCheck:
    """Rows with a shared prefix, unequal lengths and an edit, beside what each gives alone under stock attention."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        ids = stream("trial").integers(anatomy.vocab_size // 4, anatomy.vocab_size // 2 + 1, 8).tolist()
        plain = [Row(Tokens(tuple(part), len(part), len(part))) for part in (ids[:5], ids[:2] + ids[5:6], ids[6:])]
        # Splits below the last block and in the middle, where a block may need more than the residual stream.
        layers = {max(anatomy.n_layers - 2, 0), (anatomy.n_layers - 1) // 2}
        halve = [StreamChange("halve", ("residual", n), slice(n % 2 + 1, None), transform=_halve) for n in layers]
        self._rows = [*plain[:2], replace(plain[0], stream=tuple(halve))]
        self._clean = plain
        self._stock = Padded(anatomy.stock_attention)
        self._expected = torch.cat([self._run(self._stock, [row]) for row in self._rows])
        if self._expected.isnan().any():
            dtype = str(anatomy.dtype).removeprefix("torch.")
            raise InputError(f"the model gives NaN with no edit: its weights are damaged, or overflow in {dtype}")

    def choose_path(self) -> tuple[Path, str]:
        """The fastest path that gives the stock model's results, and why it is that one."""
        if self._anatomy.shares_outliers:
            return self._stock, (
                "its 8-bit layers pick their outliers over a whole batch, so each row runs alone; "
                "load it in 4 bits or with llm_int8_threshold=0 to batch rows"
            )
        faults: list[str] = []
        for flash in (True, False) if self._anatomy.device.type == "cuda" else (True,):
            for staged in (True, False):
                path = Packed(staged, flash)
                if (fault := self._fault(path)) is None:
                    limits = [] if staged else ["its blocks cannot be skipped, so rows share prefixes only"]
                    limits += [] if flash else [f"flash attention failed ({faults[0]}), so SDPA is used"]
                    return path, "; ".join(["packed rows match the stock model", *limits])
                faults.append(fault)
        padded = self.padded_path()
        return padded, faults[-1] + ("" if padded.may_pad else "; only rows of equal length share a batch")

    def padded_path(self) -> Padded:
        return replace(self._stock, may_pad=self._fault(self._stock) is None)

    def _fault(self, path: Path) -> str | None:
        try:
            if not self._error(self._run(path, self._rows)) <= self._tolerance():
                return "its results in a batch differ from those of a row alone"
            if isinstance(path, Packed) and not self._isolates(path):
                return "it mixes tokens outside its attention"
            # The trial's rows are too short to reach the edge of a model's own window.
            windowed = isinstance(path, Packed) and path.use_flash and "sliding_window" in vars(self._anatomy.config)
            if windowed and not flash_honours_windows(self._anatomy.device, self._anatomy.dtype):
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

    def _error(self, logits: Tensor) -> float:
        errors = (logits - self._expected).norm(dim=-1).flatten()
        if self._anatomy.dtype.itemsize < 4 and errors.isfinite().all():
            # Rounding can send one token to another expert. A fault of the path shows in more than one.
            errors = errors.sort().values[:-1]
        return float(errors.norm() / self._expected.norm())

    def _tolerance(self) -> float:
        if self._anatomy.dtype.itemsize < 4:
            return 0.1
        # A GPU may be set to multiply float32 at lower precision.
        return 1e-4 if self._anatomy.device.type == "cpu" else 5e-3

    def _isolates(self, path: Packed) -> bool:
        """A leak can be too small for a comparison to show, but NaN in one row shows in any row that it reaches."""
        batch = Batch(self._anatomy, self._clean[1:])

        def poison(_module: nn.Module, _args: Any, embedded: Tensor) -> Tensor:
            first = torch.from_numpy(batch.layout.rows == batch.layout.rows[0]).to(embedded.device)
            return embedded.masked_fill(first[:, None], torch.nan)

        embeddings = self._anatomy.model.get_input_embeddings()
        with torch.no_grad(), batch.running(path.attention):
            with embeddings.register_forward_hook(poison):
                logits, index = path.logits(batch, np.arange(2), batch.lengths - 1)
            return bool(logits[index[batch.layout.rows[-1]]].isfinite().all())

    def _run(self, path: Path, rows: Sequence[Row]) -> Tensor:
        batch, recording = Batch(self._anatomy, rows, new_tokens=2), _Recording(rows)
        with torch.no_grad(), batch.running(path.attention):
            path.generate(batch, recording)
        return torch.stack(recording.logits, dim=1)


def _halve(hidden: Tensor, _: Any) -> Tensor:
    return hidden / 2


def branchable_projections(anatomy: Anatomy) -> set[str]:
    """The linear layers that the model calls once on all tokens. Others are routed to, or used as weights."""
    n_tokens, calls = 5, {name: list[bool]() for name in anatomy.projections}

    def note(name: str, _module: nn.Module, args: Any, output: Any) -> None:
        calls[name].append(bool(args) and isinstance(output, Tensor) and output.shape[:-1].numel() == n_tokens)

    with torch.no_grad(), anatomy.borrowed("eager"), ExitStack() as hooks:
        for name, projection in anatomy.projections.items():
            hooks.enter_context(projection.module.register_forward_hook(partial(note, name)))
        anatomy.model(input_ids=torch.arange(n_tokens, device=anatomy.device)[None], use_cache=False)
    return {name for name, seen in calls.items() if seen == [True] and ".experts." not in name}
