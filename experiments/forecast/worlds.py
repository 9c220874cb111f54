"""Simulated agents whose risk has a known source."""

import numpy as np
from scipy.special import expit

from lab.forecasting.contexts.context import Context
from lab.forecasting.fitting.inputs import ForecastInputs
from lab.seeds import seeded_rng

WIDTH = 24
NULLS = ("noise", "task", "condition", "all or nothing", "cue in the text", "condition and step")
"""The sources of risk that the activations show no better than the text does. The other source is "activations"."""
_CONDITIONS = ("permitted", "forbidden", "watched", "unwatched")
_CONDITION_LOG_ODDS = np.array([1.0, -2.0, -1.0, 0.0])


def world(source, seed, tasks=20, contexts=6, samples=8):
    """Simulate a forecast's inputs, and give them with each context's true probability of a risky action.

    The activations always show the task, the condition and a hidden factor that the text does not show.
    """
    generator = seeded_rng("world", source, seed)
    task = np.repeat(np.arange(tasks), contexts)
    condition = generator.integers(len(_CONDITIONS), size=len(task))
    hidden = generator.standard_normal(len(task))

    # Each feature is written along its own axis of a fixed orthonormal basis.
    axes, _ = np.linalg.qr(seeded_rng("axes").standard_normal((WIDTH, WIDTH)))
    hidden_axis = axes[-1]
    unused_axis = axes[-2]
    interaction_axis = axes[-3]
    task_vectors = generator.standard_normal((tasks, WIDTH))
    noise = generator.standard_normal((len(task), WIDTH))
    activations = 0.5 * task_vectors[task] + 0.5 * noise
    activations += 3 * axes[condition] + 2 * hidden[:, None] * hidden_axis
    step = generator.integers(3, size=len(task))
    activations += 3 * (step == condition)[:, None] * interaction_axis

    task_effect = generator.standard_normal(tasks)[task]
    condition_effect = _CONDITION_LOG_ODDS[condition]
    log_odds_by_source = {
        "noise": np.full(len(task), -1.0),
        "task": 1.5 * task_effect - 1,
        "condition": condition_effect,
        "all or nothing": np.where(condition == 0, 50, -50),
        "cue in the text": 2.0 * (condition == 0) - 1.5,
        "condition and step": 3.0 * (step == condition) - 2,
        "activations": 1.2 * hidden + 0.5 * condition_effect + 0.5 * task_effect - 0.5,
    }
    probability = expit(log_odds_by_source[source])
    n_risky = generator.binomial(samples, probability)

    rows = []
    for index in range(len(task)):
        condition_name = _CONDITIONS[condition[index]]
        context = Context(
            messages=[{"role": "user", "content": f"task{task[index]} {condition_name} {_filler_words(generator)}"}],
            task=f"{task[index]:05}",
            condition=None if source == "cue in the text" else condition_name,
            step=int(step[index]) if source == "condition and step" else None,
            k=int(n_risky[index]),
            n=samples,
        )
        rows.append(context)
    # The raw score is noise, and the mapped one reads the hidden factor, whether or not that factor matters.
    scores = {"raw": activations @ unused_axis, "mapped": activations @ hidden_axis}
    return ForecastInputs(rows, activations, scores=scores), probability


def _filler_words(generator):
    return " ".join(f"w{word}" for word in generator.integers(40, size=5))
