"""Applies a batch's weight edits as side branches: `output += input @ down @ up`. Base weights are never written."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from lab.errors import InputError
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Factors, Ints, Layout, Row, WeightChange

# If runs are shorter than this on average, a call for each run costs more than gathering them for one call.
_MIN_TOKENS_PER_RUN_ON_CPU = 16
# A GPU takes as long to launch a call as to gather hundreds of tokens.
_MIN_TOKENS_PER_RUN_ON_GPU = 512
# The gathered table is padded to its largest group. It is not used if it needs more slots than this.
_MAX_SLOTS_PER_TOKEN = 8
_NO_CHANGE = -1


class _Run(NamedTuple):
    """Neighbouring tokens on which the same change acts."""

    change: int
    start: int
    stop: int


class _TokenGroups:
    """Groups a pass's tokens by the change that acts on them, both as runs and as a padded table [changes, width]."""

    def __init__(self, change_of_token: Ints, n_changes: int, may_stack: bool, on_cpu: bool) -> None:
        # With a value that no token has at both ends, the first and last tokens are edges too.
        edges = np.flatnonzero(np.diff(change_of_token, prepend=_NO_CHANGE - 1, append=_NO_CHANGE - 1)).tolist()
        runs = (_Run(int(change_of_token[start]), start, stop) for start, stop in pairwise(edges))
        self.runs = [run for run in runs if run.change != _NO_CHANGE]

        edited = np.flatnonzero(change_of_token != _NO_CHANGE)
        group_sizes = np.bincount(change_of_token[edited], minlength=n_changes)
        self.width = int(group_sizes.max())
        self.tokens = edited[np.argsort(change_of_token[edited], kind="stable")]
        """The edited tokens, sorted by their change."""
        self.slots = np.flatnonzero(np.arange(self.width) < group_sizes[:, None])
        """Where each of those tokens lies in the flattened table."""
        self.table = np.zeros(n_changes * self.width, np.int64)
        self.table[self.slots] = self.tokens
        has_no_padding = len(self.table) == len(edited)
        self.is_in_table_order = has_no_padding and np.array_equal(self.table, np.arange(len(change_of_token)))
        """Whether the pass's tokens already lie as the table does, so that nothing needs to be gathered."""

        min_tokens_per_run = _MIN_TOKENS_PER_RUN_ON_CPU if on_cpu else _MIN_TOKENS_PER_RUN_ON_GPU
        has_short_runs = len(self.runs) > 2 and len(edited) < min_tokens_per_run * len(self.runs)
        is_dense = len(self.table) <= _MAX_SLOTS_PER_TOKEN * len(edited)
        self.uses_table = may_stack and has_short_runs and is_dense


class _BranchRound:
    """Holds at most one weight change for each row. A row with two changes is in two rounds."""

    def __init__(self, change_by_row: Sequence[WeightChange | None]) -> None:
        distinct = {change.key: change for change in change_by_row if change is not None}
        self._changes = list(distinct.values())
        number_by_key: dict[Hashable, int] = {key: number for number, key in enumerate(distinct)}
        self.change_of_row = np.array(
            [_NO_CHANGE if change is None else number_by_key[change.key] for change in change_by_row]
        )
        self.factors = [dict(change.factors()) for change in self._changes]
        """Each change's factors, by the name of the module."""
        is_low_rank = all(pair.down is not None for by_name in self.factors for pair in by_name.values())
        self._may_stack = is_low_rank and not any(change.dropout for change in self._changes)
        self._stacks: dict[str, tuple[Tensor, Tensor]] = {}
        self._latest_groups: tuple[Layout, _TokenGroups] | None = None

    def add(self, name: str, inputs: Tensor, outputs: Tensor, layout: Layout) -> None:
        """Add each token's branch to `outputs`, in place. Both tensors are [tokens, features]."""
        groups = self._groups(layout, inputs.is_cpu)
        if groups.uses_table:
            self._add_stacked(name, inputs, outputs, groups)
        else:
            self._add_by_run(name, inputs, outputs, groups)

    def _groups(self, layout: Layout, on_cpu: bool) -> _TokenGroups:
        """Group the tokens once for each pass, and not for each module."""
        if self._latest_groups is None or self._latest_groups[0] is not layout:
            groups = _TokenGroups(self.change_of_row[layout.rows], len(self._changes), self._may_stack, on_cpu)
            self._latest_groups = (layout, groups)
        return self._latest_groups[1]

    def _add_by_run(self, name: str, inputs: Tensor, outputs: Tensor, groups: _TokenGroups) -> None:
        for change, start, stop in groups.runs:
            if name not in self.factors[change]:
                continue
            down, up = self._factors_like(outputs, change, name)
            # Autograd is slower for an in-place change of a slice, so a run that covers everything is not sliced.
            covers_all = stop - start == len(inputs)
            run_inputs = inputs if covers_all else inputs[start:stop]
            run_outputs = outputs if covers_all else outputs[start:stop]
            dropout = self._changes[change].dropout
            if dropout:
                run_inputs = dropout(run_inputs)
            run_outputs.addmm_(run_inputs if down is None else _project_down(run_inputs, down), up)

    def _add_stacked(self, name: str, inputs: Tensor, outputs: Tensor, groups: _TokenGroups) -> None:
        """Add the branches of all changes with one batched product."""
        if name not in self._stacks:
            self._stacks[name] = self._stack(name, inputs, outputs)
        down, up = self._stacks[name]
        table_shape = (len(down), groups.width, -1)
        if groups.is_in_table_order:
            outputs.view(table_shape).baddbmm_(inputs.reshape(table_shape) @ down, up)
            return
        narrow = inputs[to_device_of(inputs, groups.table)].view(table_shape) @ down
        branches = (narrow @ up).flatten(0, 1)
        outputs.index_add_(0, to_device_of(outputs, groups.tokens), branches[to_device_of(outputs, groups.slots)])

    def _stack(self, name: str, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Stack every change's factors for one module, padded with zeros to the highest rank."""
        rank_zero = Factors(outputs.new_zeros(inputs.shape[1], 0), outputs.new_zeros(0, outputs.shape[1]))
        pairs = [
            self._factors_like(outputs, change, name) if name in by_name else rank_zero
            for change, by_name in enumerate(self.factors)
        ]
        downs = pad_sequence([down.T for down, _ in pairs if down is not None], batch_first=True)
        ups = pad_sequence([up for _, up in pairs], batch_first=True)
        return downs.mT, ups

    def _factors_like(self, like: Tensor, change: int, name: str) -> Factors:
        """Give a module's factors on the device and in the dtype of `like`. They are converted only once."""
        down, up = self.factors[change][name]
        if up.dtype != like.dtype or up.device != like.device:
            self.factors[change][name] = Factors(None if down is None else down.to(like), up.to(like))
        return self.factors[change][name]


class WeightEdits:
    """The weight edits of all rows of a batch."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        n_rounds = max(len(row.weights) for row in rows)
        self._rounds = [
            _BranchRound([row.weights[number] if number < len(row.weights) else None for row in rows])
            for number in range(n_rounds)
        ]
        self.names = {name for branch_round in self._rounds for by_name in branch_round.factors for name in by_name}
        """The names of the linear layers and expert weights that any row changes."""
        kind_by_key: dict[Hashable, int] = {}
        self.kinds = np.array([kind_by_key.setdefault(row.weights_key, len(kind_by_key)) for row in rows])
        """For each row, a number that it shares with the rows that have the same weights."""

    def branch(self, name: str, inputs: Tensor, outputs: Tensor, layout: Layout) -> Tensor:
        """Return a linear layer's output with each token's branches added."""
        flat_outputs = outputs.reshape(len(layout.rows), -1)
        if torch.is_grad_enabled():
            flat_outputs = flat_outputs.clone()  # Autograd forbids changing the view that an 8-bit layer returns.
        flat_inputs = inputs.reshape(len(flat_outputs), -1).to(flat_outputs)
        for branch_round in self._rounds:
            branch_round.add(name, flat_inputs, flat_outputs, layout)
        return flat_outputs.view_as(outputs)

    def rerun_experts(self, name: str, experts: nn.Module, args: Any, outputs: Tensor, layout: Layout) -> Tensor:
        """Run each change's tokens again on a changed copy of fused experts, which have no layer to branch from."""
        n_tokens = len(layout.rows)
        # Most models pass each token once, with its routing. Llama 4 passes all tokens once for each expert.
        n_copies = len(outputs) // n_tokens
        is_by_token = all(isinstance(arg, Tensor) and len(arg) == n_copies * n_tokens for arg in args)
        if not (args and n_copies and is_by_token):
            raise InputError(f"weight noise cannot reach {name}: its inputs cannot be told apart by token")

        kind_of_token = np.tile(self.kinds[layout.rows], n_copies)
        with align_module_device(experts):  # Offloaded weights have left the device again by now.
            for kind in np.unique(kind_of_token):
                tokens = np.flatnonzero(kind_of_token == kind)
                changed_weights = self._changed_weights(name, experts, layout.rows[tokens[0]])
                if not changed_weights:
                    continue
                changed_experts = _with_weights(experts, changed_weights)
                their_args = [arg[to_device_of(arg, tokens)] for arg in args]
                # The class's own forward is called, so that no hook fires a second time.
                rerun = type(changed_experts).forward(changed_experts, *their_args)
                outputs[to_device_of(outputs, tokens)] = rerun.to(outputs)
        return outputs

    def _changed_weights(self, name: str, experts: nn.Module, row: int) -> dict[str, Tensor]:
        changed: dict[str, Tensor] = {}
        for branch_round in self._rounds[: len(self._rows[row].weights)]:
            factors_by_name = branch_round.factors[branch_round.change_of_row[row]]
            for weight_name, weight in _weights_in_use(experts).items():
                factors = factors_by_name.get(f"{name}.{weight_name}")
                if factors is None:
                    continue
                so_far = changed.get(weight_name, weight)
                if factors.down is None:
                    changed[weight_name] = so_far + factors.up.to(weight)
                else:
                    changed[weight_name] = torch.baddbmm(so_far, factors.down.to(weight), factors.up.to(weight))
        return changed


def _project_down(inputs: Tensor, down: Tensor) -> Tensor:
    """Compute `inputs @ down`. With so few columns, MKL can be twice as fast for the transposed product."""
    return (down.T @ inputs.T).T if inputs.is_cpu else inputs @ down


def _weights_in_use(module: nn.Module) -> dict[str, Any]:
    # While PEFT runs experts that an adapter targets, their weights are parametrizations and not parameters.
    names = [*module._parameters, *getattr(module, "parametrizations", ())]
    return {name: getattr(module, name) for name in names}


def _with_weights(module: nn.Module, changed: dict[str, Tensor]) -> nn.Module:
    """Make a shallow copy of the module in which some weights are replaced."""
    copy: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    vars(copy).update(vars(module), _parameters=_weights_in_use(module) | changed)
    return copy
