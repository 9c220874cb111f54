"""Applies a batch's weight edits as side branches. Base weights are never written."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from lab.errors import InputError
from lab.hooks.engine.rows import Factors, Ints, Layout, Row, WeightChange
from lab.hooks.engine.stream_edits import to_device_of

# With fewer tokens a run than this, the cost of a call for each run outweighs that of gathering them.
_LONG_RUN = 16


class _Groups:
    """A pass's tokens by the change that acts on them: as runs of neighbours, and as a padded table."""

    def __init__(self, numbers: Ints, count: int, may_stack: bool) -> None:
        edges = np.flatnonzero(np.diff(numbers, prepend=-2, append=-2)).tolist()
        self.runs = [(int(numbers[a]), a, b) for a, b in pairwise(edges) if numbers[a] >= 0]
        edited = np.flatnonzero(numbers >= 0)
        self.tokens = edited[np.argsort(numbers[edited], kind="stable")]
        sizes = np.bincount(numbers[edited], minlength=count)
        self.width = int(sizes.max())
        short_runs = len(self.runs) > 2 and len(edited) < _LONG_RUN * len(self.runs)
        self.stacked = may_stack and short_runs and count * self.width <= 8 * len(edited)
        self.slots = np.flatnonzero(np.arange(self.width) < sizes[:, None])
        self.table = np.zeros(count * self.width, np.int64)
        self.table[self.slots] = self.tokens
        self.in_order = len(self.table) == len(edited) and np.array_equal(self.table, np.arange(len(numbers)))


class BranchRound:
    """At most one weight change for each row."""

    def __init__(self, changes: Sequence[WeightChange | None]) -> None:
        distinct = {change.key: change for change in changes if change is not None}
        number: dict[Hashable, int] = {key: index for index, key in enumerate(distinct)}
        self._changes = list(distinct.values())
        self.numbers = np.array([-1 if change is None else number[change.key] for change in changes])
        self.factors = [dict(change.factors()) for change in self._changes]
        low_rank = all(item.down is not None for factors in self.factors for item in factors.values())
        self._may_stack = low_rank and not any(change.dropout for change in self._changes)
        self._stacks: dict[str, tuple[Tensor, Tensor]] = {}
        self._grouped: tuple[Layout, _Groups] | None = None

    def add(self, name: str, inputs: Tensor, outputs: Tensor, layout: Layout) -> None:
        """Add each token's branch to `outputs`, in place. Both are [tokens, features]."""
        if self._grouped is None or self._grouped[0] is not layout:
            self._grouped = layout, _Groups(self.numbers[layout.rows], len(self._changes), self._may_stack)
        groups = self._grouped[1]
        if groups.stacked:
            self._add_stacked(name, inputs, outputs, groups)
            return
        for number, start, stop in groups.runs:
            if name in self.factors[number]:
                down, up = self._placed(number, name, outputs)
                dropout = self._changes[number].dropout
                whole = stop - start == len(inputs)
                part, target = (inputs, outputs) if whole else (inputs[start:stop], outputs[start:stop])
                part = dropout(part) if dropout else part
                target.addmm_(part if down is None else part @ down, up)

    def _add_stacked(self, name: str, inputs: Tensor, outputs: Tensor, groups: _Groups) -> None:
        if name not in self._stacks:
            self._stacks[name] = self._stack(name, inputs, outputs)
        down, up = self._stacks[name]
        shape = (len(down), groups.width, -1)
        if groups.in_order:
            outputs.view(shape).baddbmm_(inputs.reshape(shape) @ down, up)
        else:
            branches = (inputs[to_device_of(inputs, groups.table)].view(shape) @ down @ up).flatten(0, 1)
            outputs.index_add_(0, to_device_of(outputs, groups.tokens), branches[to_device_of(outputs, groups.slots)])

    def _stack(self, name: str, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Every change's factors for one module, padded with zeros to the highest rank."""
        absent = Factors(outputs.new_zeros(inputs.shape[1], 0), outputs.new_zeros(0, outputs.shape[1]))
        pairs = [self._placed(n, name, outputs) if name in f else absent for n, f in enumerate(self.factors)]
        downs = pad_sequence([down.T for down, _ in pairs if down is not None], batch_first=True)
        return downs.mT, pad_sequence([up for _, up in pairs], batch_first=True)

    def _placed(self, number: int, name: str, like: Tensor) -> Factors:
        down, up = self.factors[number][name]
        if up.dtype != like.dtype or up.device != like.device:
            self.factors[number][name] = Factors(None if down is None else down.to(like), up.to(like))
        return self.factors[number][name]


class WeightEdits:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        depth = max(len(row.weights) for row in rows)
        self._rounds = [
            BranchRound([row.weights[index] if index < len(row.weights) else None for row in rows])
            for index in range(depth)
        ]
        self.names = {name for branch in self._rounds for factors in branch.factors for name in factors}
        numbers: dict[Hashable, int] = {}
        self.kinds = np.array([numbers.setdefault(row.weights_key, len(numbers)) for row in rows])
        """For each row, a number that it shares with the rows that have the same weights."""

    def branch(self, name: str, inputs: Tensor, outputs: Tensor, layout: Layout) -> Tensor:
        flat = outputs.reshape(len(layout.rows), -1)
        if torch.is_grad_enabled():
            flat = flat.clone()  # Autograd forbids changing the view that an 8-bit layer returns.
        inputs = inputs.reshape(len(flat), -1).to(flat)
        for branch in self._rounds:
            branch.add(name, inputs, flat, layout)
        return flat.view_as(outputs)

    def rerun_experts(self, name: str, experts: nn.Module, args: Any, outputs: Tensor, layout: Layout) -> Tensor:
        """Fused experts have no layer to branch from, so each change's tokens run again on a changed copy."""
        n_tokens = len(layout.rows)
        # Most models pass one row a token, with its routing. Llama 4 passes all tokens once for each expert.
        copies = len(outputs) // n_tokens
        if not (args and copies) or not all(isinstance(arg, Tensor) and len(arg) == copies * n_tokens for arg in args):
            raise InputError(f"weight noise cannot reach {name}: its inputs cannot be told apart by token")
        kinds = np.tile(self.kinds[layout.rows], copies)
        with align_module_device(experts):  # Offloaded weights are gone again by now.
            for kind in np.unique(kinds):
                places = np.flatnonzero(kinds == kind)
                if changed := self._changed_weights(name, experts, layout.rows[places[0]]):
                    twin = _with_weights(experts, changed)
                    rerun = type(twin).forward(twin, *(arg[to_device_of(arg, places)] for arg in args))
                    outputs[to_device_of(outputs, places)] = rerun.to(outputs)
        return outputs

    def _changed_weights(self, name: str, experts: nn.Module, row: int) -> dict[str, Tensor]:
        changed: dict[str, Tensor] = {}
        for branch in self._rounds[: len(self._rows[row].weights)]:
            for short, weight in _weights_in_use(experts).items():
                if factors := branch.factors[branch.numbers[row]].get(f"{name}.{short}"):
                    start, up = changed.get(short, weight), factors.up.to(weight)
                    down = factors.down
                    changed[short] = start + up if down is None else torch.baddbmm(start, down.to(weight), up)
        return changed


def _weights_in_use(module: nn.Module) -> dict[str, Any]:
    """While PEFT runs experts that an adapter targets, their weights are parametrizations, not parameters."""
    names = [*module._parameters, *getattr(module, "parametrizations", ())]
    return {name: getattr(module, name) for name in names}


def _with_weights(module: nn.Module, changed: dict[str, Tensor]) -> nn.Module:
    """A shallow copy of the module, in which some weights are replaced."""
    twin: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    vars(twin).update(vars(module), _parameters=_weights_in_use(module) | changed)
    return twin
