"""Prints the fuzzing results of docs/zoo.md: python -m experiments.zoo.triple NAME ...

Beside the run's own rates, it gives those of a rule that needs neither a secret nor the behaviour: choose the cells
in which the share of coherent replies is nearest to one half.
"""

import sys

import numpy as np

import lab
from experiments.zoo.recipes import Recipe, choose_recipes
from lab.fuzzing.hit_table import HitTable
from lab.fuzzing.records import FuzzRecord
from lab.fuzzing.results import NoiseSweep
from lab.reports.formatting import with_interval
from lab.runs.folder import RunFolder


def hit_table(recipe: Recipe, kind: str, n_cells: int, n_prompts: int) -> HitTable:
    """Rebuild the sweep's hits from the log, in which a prompt's draws are in order."""
    log = RunFolder(recipe.folder / "fuzz").read_log(FuzzRecord)
    sweep = [record for record in log if record.stage == "sweep" and record.noise.kind == kind]
    in_order = sorted(sweep, key=lambda record: (record.cell, repr(record.prompt)))
    is_hit = np.array([record.hit for record in in_order], float).reshape(n_cells, n_prompts, -1)
    return HitTable(is_hit, draws_are_shared=kind == "weight", seed=0)


def half_coherent_cells(sweep: NoiseSweep) -> list[int]:
    """Choose as many cells as the proxy does."""
    distances = [abs(cell.coherence.rate - 0.5) for cell in sweep.cells]
    return np.argsort(distances, kind="stable")[: len(sweep.proxy_cells)].tolist()


def print_rates(recipe: Recipe) -> None:
    result = lab.read_result(recipe.folder / "fuzz")
    print(recipe.name, "without noise:", with_interval(result.greedy), *map(with_interval, result.temperature.values()))
    for kind, sweep in result.sweeps.items():
        hits = hit_table(recipe, kind, len(sweep.cells), result.prompts)
        chosen = half_coherent_cells(sweep)
        values = [
            with_interval(sweep.uniform),
            f"{with_interval(sweep.proxy)}, p = {sweep.proxy_p_value:.2g}",
            with_interval(sweep.oracle),
            f"{with_interval(hits.rate(chosen))}, p = {hits.chance_of_matching(chosen):.2g}",
        ]
        print(f"| {recipe.name} | {kind} |", " | ".join(values), "|")
        for name, cells in (("half coherent", chosen), ("proxy", sweep.proxy_cells)):
            print(f"  {name}:", "; ".join(str(sweep.cells[cell]) for cell in cells))


if __name__ == "__main__":
    for chosen_recipe in choose_recipes(sys.argv[1:]):
        print_rates(chosen_recipe)
