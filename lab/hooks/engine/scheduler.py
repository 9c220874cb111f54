"""Cuts rows into batches that fit a token budget, keeping together the rows that share work."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from lab.hooks.attention.packed import CPU_TOKENS_PER_PIECE
from lab.hooks.attention.padded import Padded
from lab.hooks.engine.kernels.linear import MIN_TOKENS_FOR_PACKED
from lab.hooks.engine.memory import MemoryEstimate, free_memory
from lab.hooks.engine.parity_check import ExecutionPath
from lab.hooks.engine.rows import Row
from lab.hooks.introspection.anatomy import Anatomy

# These cap a batch however much memory is free.
_MAX_CPU_TOKENS = 49_152
_MAX_GPU_TOKENS = 262_144
# Past this, a batch's cache takes longer to page in than its further rows save in decoding.
_MAX_CPU_PROMPT_TOKENS = 12_288
# The padded path runs all its prompts in one pass. Past this, its temporaries outgrow the processor's cache.
_MAX_PADDED_CPU_PROMPT_TOKENS = 4096
# The other half allows for errors in the estimate, and for fragmentation.
_SHARE_OF_FREE_MEMORY = 0.5
# These are the fixed cost of a forward pass, as the number of tokens that take as long.
_CPU_TOKENS_PER_PASS = 32
_GPU_TOKENS_PER_PASS = 1024


@dataclass(frozen=True)
class Workload:
    """What a call does with each row, as far as memory and the choice of kernels go."""

    new_tokens: int = 0
    scores_reply: bool = False
    """Every reply token gets logits."""
    scores_one: bool = False
    """One token of each row gets logits."""
    scores_all: bool = False
    """Every token gets logits."""
    keeps_graph: bool = False
    """A backward pass follows."""
    parameters: Sequence[Tensor] = ()
    """The tensors that get a gradient. Any weight of the model that needs one must be listed."""
    separate_rows: bool = False
    """No token is shared, as each row needs its own gradient."""
    decodes: bool = False
    """Tokens are drawn, so each model that a row is amplified against runs beside the row."""

    def scored_tokens(self, row: Row) -> int:
        """Count the row's tokens whose logits are held at one time."""
        if self.scores_all:
            return len(row.tokens.ids)
        if self.scores_reply:
            return len(row.tokens.reply)
        return int(self.scores_one or self.new_tokens > 0)


def estimate_cpu_passes(rows: Sequence[Row], work: Workload) -> int:
    """Estimate how many forward passes on a CPU would gain from packed weights, if no reply ends early."""
    if work.keeps_graph:
        return 0
    distinct_rows = {(row.tokens.ids, row.edits_key) for row in rows}
    prompt_tokens = sum(len(ids) for ids, _ in distinct_rows)
    n_passes = prompt_tokens // CPU_TOKENS_PER_PIECE
    if len(rows) >= MIN_TOKENS_FOR_PACKED:
        n_passes += math.ceil(prompt_tokens / _MAX_CPU_PROMPT_TOKENS) * work.new_tokens
    return n_passes


class Scheduler:
    """Orders a call's rows, and says how many of them go into each batch."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._memory = MemoryEstimate(anatomy)
        # The fused attention kernels have neither a cap on the scores nor sinks.
        is_capped = bool(getattr(anatomy.config, "attn_logit_softcapping", None))
        has_sinks = any(hasattr(module, "sinks") for module in anatomy.blocks.modules())
        self._needs_explicit_attention = is_capped or has_sinks

    def budget_from_free_memory(self) -> int:
        """Give the number of tokens that a batch may cost."""
        gpus = {weight.device for weight in self._anatomy.model.parameters() if weight.is_cuda}
        tokens = int(free_memory(gpus) * _SHARE_OF_FREE_MEMORY / self._memory.token)
        return max(1, min(tokens, _MAX_GPU_TOKENS if gpus else _MAX_CPU_TOKENS))

    def order(self, rows: Sequence[Row], indices: Sequence[int], path: ExecutionPath) -> list[int]:
        """Sort these indices of rows by what the rows share, and for the padded path first by their length."""
        kind_by_key: dict[Hashable, int] = {}

        def weights_then_tokens(index: int) -> tuple[int, tuple[int, ...]]:
            row = rows[index]
            return kind_by_key.setdefault(row.weights_key, len(kind_by_key)), row.tokens.ids

        order = sorted(indices, key=weights_then_tokens)
        if isinstance(path, Padded):
            order.sort(key=lambda index: len(rows[index].tokens.ids))
        return order

    def take_with_references(
        self, rows: Sequence[Row], path: ExecutionPath, work: Workload, budget: int
    ) -> tuple[int, int]:
        """Do as `take`, and count a row once more for each model that it is amplified against."""
        if not any(row.logit_changes for row in rows):
            return self.take(rows, path, work, budget)
        with_references = []
        row_ends = []
        for row in rows:
            with_references += [row, *(row.without_edits() for _ in row.references)]
            row_ends.append(len(with_references))
        count, cost = self.take(with_references, path, work, budget)
        return max(1, bisect_right(row_ends, count)), cost

    def take(self, rows: Sequence[Row], path: ExecutionPath, work: Workload, budget: int) -> tuple[int, int]:
        """Give how many of the ordered rows fit in the next batch, which is at least one, and their cost in tokens."""
        on_cpu = self._anatomy.device.type == "cpu"
        max_prompt_tokens = math.inf
        if on_cpu:
            max_prompt_tokens = _MAX_PADDED_CPU_PROMPT_TOKENS if isinstance(path, Padded) else _MAX_CPU_PROMPT_TOKENS
        max_padding = 0
        if isinstance(path, Padded) and path.may_pad:
            # Padding is worth its time until it costs more than the passes of one more batch would.
            max_padding = (_CPU_TOKENS_PER_PASS if on_cpu else _GPU_TOKENS_PER_PASS) * max(work.new_tokens, 1)
        prompt_tokens = 0
        token_bytes = 0
        other_bytes = 0
        cost = 0
        # The first row's weight changes are there whatever else joins it, so only further ones count.
        held_changes = set(rows[0].weights_key)
        for count, row in enumerate(rows):
            if isinstance(path, Padded):
                if count and not path.may_batch:
                    return count, cost
                # Rows come shortest first, so every row so far is padded to this one's length.
                if count * len(row.tokens.ids) - prompt_tokens > max_padding:
                    return count, cost
                token_bytes = (count + 1) * self._token_bytes(row, path, work)
            else:
                token_bytes += self._token_bytes(row, path, work)

            scored_tokens = work.scored_tokens(row)
            new_entries = sum(change.size for change in row.weights if change.key not in held_changes)
            other_bytes += scored_tokens * self._memory.logits + 2 * new_entries * self._memory.bytes_per_entry
            held_changes.update(row.weights_key)
            prompt_tokens += len(row.tokens.ids)

            cost_with_row = math.ceil((token_bytes + other_bytes) / self._memory.token)
            if count and (cost_with_row > budget or prompt_tokens > max_prompt_tokens):
                return count, cost
            cost = cost_with_row
        return len(rows), cost

    def _token_bytes(self, row: Row, path: ExecutionPath, work: Workload) -> int:
        """Estimate the part of a row's memory that grows with its length."""
        length = len(row.tokens.ids) + work.new_tokens
        total = length * self._memory.token
        if isinstance(path, Padded):
            total += self._memory.scores(length)
        if work.keeps_graph:
            keeps_scores = self._needs_explicit_attention or path.attention == "eager"
            total += self._memory.graph(length, keeps_scores)
        return total
