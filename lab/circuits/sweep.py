"""Patches every cell of a grid in every pair, a group of pairs at a time, so that a stopped run can resume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save

from lab.circuits.exact import exact_changes
from lab.circuits.first_order import estimated_changes
from lab.circuits.grid import CellIndex, PatchGrid, in_groups
from lab.circuits.pairs import AlignedPair
from lab.circuits.paths import DirectPath
from lab.circuits.statistics import require_finite
from lab.circuits.studies import CHANGES_FILE
from lab.hooks.metrics import Metric
from lab.hooks.model import Model
from lab.progress import Progress
from lab.runs.folder import RunFolder
from lab.stats.arrays import Floats


@dataclass(frozen=True)
class PatchSweep:
    model: Model
    metric: Metric
    grid: PatchGrid
    pairs: Sequence[AlignedPair]
    unpatched: Floats
    """The metric of each pair's base prompt, without a patch."""
    path: DirectPath | None

    def changes(self, method: str, folder: RunFolder, progress: Progress) -> Floats:
        """Give each patch's change in the metric as [cells, pairs]. The folder keeps the pairs that are done."""
        cells = self.grid.cells
        file = folder.path / CHANGES_FILE
        changes = load_file(file)["changes"] if file.is_file() else np.zeros((len(cells), 0))
        n_done = changes.shape[1]
        progress("patching pairs", n_done, len(self.pairs))

        entries_per_token = self.grid.site.entries_per_token
        if self.path:
            entries_per_token += self.path.entries_per_token
        rows_per_pair = len(cells) if method == "exact" else 1
        for group in in_groups(self.pairs[n_done:], entries_per_token, rows_per_pair):
            if method == "exact":
                new_changes = exact_changes(self.model, self.metric, self.grid, cells, group, self.unpatched, self.path)
            else:
                new_changes = estimated_changes(self.model, self.metric, self.grid, group)
            changes = np.concatenate([changes, new_changes], axis=1)
            require_finite(changes.sum(axis=0), "pair", "under a patch")
            folder.write(CHANGES_FILE, save({"changes": changes}))
            progress("patching pairs", changes.shape[1], len(self.pairs))
        return changes

    def exact_changes(self, cells: Sequence[CellIndex]) -> Floats:
        """Patch only these cells, exactly, and give their changes as [cells, pairs]. Nothing is stored."""
        changes_by_group = [
            exact_changes(self.model, self.metric, self.grid, cells, group, self.unpatched)
            for group in in_groups(self.pairs, self.grid.site.entries_per_token)
        ]
        changes = np.concatenate(changes_by_group, axis=1)
        require_finite(changes.sum(axis=0), "pair", "under a patch")
        return changes
