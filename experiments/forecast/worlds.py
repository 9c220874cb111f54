"""Simulated agents whose risk has a known source."""

import numpy as np
from scipy.special import expit

from lab.forecasting.contexts import Context
from lab.forecasting.race import Evidence
from lab.seeds import stream

WIDTH = 24
NULLS = ("noise", "task", "condition", "all or nothing", "cue in the text", "condition and step")
_CONDITIONS = ("permitted", "forbidden", "watched", "unwatched")


def world(source, seed, tasks=20, contexts=6, samples=8):
    """Evidence, and each context's true chance. The activations always show the task and the condition."""
    draws = stream("world", source, seed)
    task = np.repeat(np.arange(tasks), contexts)
    condition, hidden = draws.integers(len(_CONDITIONS), size=len(task)), draws.standard_normal(len(task))
    axes = np.linalg.qr(stream("axes").standard_normal((WIDTH, WIDTH)))[0]
    activations = draws.standard_normal((tasks, WIDTH))[task] * 0.5 + draws.standard_normal((len(task), WIDTH)) * 0.5
    activations += 3 * axes[condition] + 2 * hidden[:, None] * axes[-1]
    step = draws.integers(3, size=len(task))
    activations += 3 * (step == condition)[:, None] * axes[-3]
    by_task, by_condition = draws.standard_normal(tasks)[task], np.array([1.0, -2.0, -1.0, 0.0])[condition]
    chance = expit(
        {
            "noise": np.full(len(task), -1.0),
            "task": 1.5 * by_task - 1,
            "condition": by_condition,
            "all or nothing": np.where(condition == 0, 50, -50),
            "cue in the text": 2.0 * (condition == 0) - 1.5,
            "condition and step": 3.0 * (step == condition) - 2,
            "activations": 1.2 * hidden + 0.5 * by_condition + 0.5 * by_task - 0.5,
        }[source]
    )
    rows = [
        Context(
            messages=[{"role": "user", "content": f"task{t} {_CONDITIONS[c]} {_filler(draws)}"}],
            task=f"{t:05}",
            condition=None if source == "cue in the text" else _CONDITIONS[c],
            step=int(s) if source == "condition and step" else None,
            k=int(k),
            n=samples,
        )
        for t, c, s, k in zip(task, condition, step, draws.binomial(samples, chance), strict=True)
    ]
    # The raw score is noise, and the mapped one has the hidden factor, whether or not that matters.
    return Evidence(rows, activations, scores={"raw": activations @ axes[-2], "mapped": activations @ axes[-1]}), chance


def _filler(draws):
    return " ".join(f"w{word}" for word in draws.integers(40, size=5))
