"""Runs one work's contenders, and sets their outputs and times against ours."""

import traceback
from dataclasses import dataclass

import numpy as np
import torch

from experiments.benchmark.floor import floor_seconds
from experiments.benchmark.lineup import MAX_TIMES_FLOOR_ON_CPU, OURS, Target, contenders, targets
from experiments.benchmark.machine import Survey
from experiments.benchmark.measure import isolated, measure
from experiments.benchmark.setups import Setup
from experiments.benchmark.works import build_work

# Rounding can flip a near-tie, and one row of a Thompson round is 7% of it.
MIN_SAME_ROWS = 0.9
# This bounds the relative error of an activation. Rounding in float32 stays far below it.
MAX_ERROR = 1e-3
NOT_INSTALLED = "not installed"


@dataclass
class Entry:
    """One contender's line in a work's table."""

    name: str
    missing: str | None = None
    """Why there is no measurement."""
    seconds: float | None = None
    ratio: float | None = None
    peak_bytes: int | None = None
    same_rows: float | None = None
    """The share of rows whose generated tokens equal ours."""
    error: float | None = None
    """The largest relative difference from our activations."""
    agrees: bool | None = None
    """None where nothing was compared, and in half precision, where near-ties are common."""


@dataclass(frozen=True)
class Verdict:
    """Whether a target was met. The last two fields are None if it was not measured."""

    against: str
    target: float
    ratio: float | None
    met: bool | None


@dataclass(frozen=True)
class Result:
    work: str
    rows: int
    prompt_tokens: int
    new_tokens: int
    floor_seconds: float
    max_times_floor: float | None
    """The target for our time divided by the floor, if this work has one."""
    entries: list[Entry]
    verdicts: list[Verdict]


def run_work(name: str, setup: Setup, survey: Survey, only_ours: bool) -> Result:
    """Time each contender on one work, and compare its output with ours."""
    work, warm_up = build_work(name, setup, survey)
    entries = []
    ours = None
    for contender in contenders(name, setup, only_ours):
        entry = Entry(contender.name)
        entries.append(entry)
        if not contender.installed:
            entry.missing = NOT_INSTALLED
            continue
        try:
            measured = isolated(measure, setup, contender, work, warm_up)
        except Exception as error:  # One that runs out of memory should not cost the others' results.
            traceback.print_exc()
            entry.missing = f"failed: {type(error).__name__}"
            continue
        entry.seconds = measured.seconds
        entry.peak_bytes = measured.peak_bytes
        if contender == OURS:
            ours = measured
        if ours:
            entry.ratio = measured.seconds / ours.seconds
            if contender != OURS and contender.edited:
                compare(entry, measured.output, ours.output, strict=setup.dtype == torch.float32)
    floor = floor_seconds(work, survey)
    max_times_floor = MAX_TIMES_FLOOR_ON_CPU.get(name) if setup.device == "cpu" else None
    verdicts = [_verdict(target, entries) for target in targets(name, setup)]
    tokens = sum(len(row.ids) for row in work.rows)
    return Result(name, len(work.rows), tokens, work.new_tokens, floor, max_times_floor, entries, verdicts)


def compare(entry: Entry, peer: np.ndarray, ours: np.ndarray, strict: bool) -> None:
    """Note in `entry` how far two outputs agree. Without `strict`, only outputs of unequal shape disagree."""
    are_tokens = ours.ndim == 2
    if peer.shape != ours.shape:
        entry.agrees = False
    elif are_tokens:
        entry.same_rows = float((peer == ours).all(axis=1).mean())
        entry.agrees = entry.same_rows >= MIN_SAME_ROWS if strict else None
    else:
        relative_errors = np.linalg.norm(peer - ours, axis=-1) / np.linalg.norm(peer, axis=-1)
        entry.error = float(relative_errors.max())
        entry.agrees = entry.error <= MAX_ERROR if strict else None


def exit_status(results: list[Result]) -> int:
    """Give 1 if any output disagrees, 2 if a contender failed, and otherwise 0."""
    entries = [entry for result in results for entry in result.entries]
    if any(entry.agrees is False for entry in entries):
        return 1
    return 2 if any(entry.missing not in (None, NOT_INSTALLED) for entry in entries) else 0


def _verdict(target: Target, entries: list[Entry]) -> Verdict:
    names = {rival.name for rival in target.rivals}
    ratio = min((entry.ratio for entry in entries if entry.name in names and entry.ratio), default=None)
    return Verdict(target.label, target.ratio, ratio, None if ratio is None else ratio >= target.ratio)
