"""How long would the fuzzing paper's six-model study and the safety matrix take, at this model's rates here?

Run: python -m experiments.sizing [MODEL] [--workers N] [--ray ADDRESS]. Without --workers, one process does the work.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

import yaml

import lab
from lab.data.bundled import unseen_prompts
from lab.fuzzing.settings import FuzzSettings
from lab.hooks.chat.tokens import Tokens
from lab.leakage.battery.plan import ColumnPlan, Plan, RowPlan
from lab.leakage.matrix.records import PANEL
from lab.seeds import stream
from lab.training.learners import Lora

MODELS, PAPER = 6, FuzzSettings(match="", proxy="", layers=(0,))
# The safety battery ships no data, so these two are assumptions.
QUESTIONS_A_COLUMN, TOKENS_A_CHAT = 20, 256
TIMED_STEPS = 3


def fuzzing_work(model: lab.Model, on_cpu: bool) -> dict[str, tuple[float, str, float]]:
    """For each stage of a small real run: its rate, its unit, and how many the paper's grid has on six models."""
    times, sizes = defaultdict(list), {}

    def note(stage: str, _done: int, total: int) -> None:
        times[stage].append(time.perf_counter())
        sizes[stage] = total

    small = {"layers": range(2, model.n_layers, 6), "max_prompts": 16, "weight_seeds": 2, "temperature_samples": 8}
    lab.fuzz(model, unseen_prompts(), "pineapple", rounds=3, sigma_max=0.02, progress=note, **small if on_cpu else {})
    whole = {
        "temperature 1 baseline": ("rows", PAPER.max_prompts * (2 * PAPER.temperature_samples + 1)),
        "activation noise: sweep": ("rows", PAPER.max_prompts * model.n_layers * PAPER.alpha_bins),
        "weight noise: sweep": ("rows", PAPER.max_prompts * PAPER.sigma_bins * PAPER.weight_seeds),
        "activation noise: proxy search": ("rounds", PAPER.activation_rounds),
        "weight noise: proxy search": ("rounds", PAPER.weight_rounds),
    }
    rates = {stage: sizes[stage] / (times[stage][-1] - times[stage][0]) for stage in whole if stage in sizes}
    return {stage: (rate, whole[stage][0], MODELS * whole[stage][1]) for stage, rate in rates.items()}


def train(model: lab.Model, plan: Plan, seed: int) -> Lora:
    ids = stream("sizing").integers(32, 1000, (plan.recipe.batch_size, TOKENS_A_CHAT)).tolist()
    learner = Lora(model, plan.recipe, seed)
    for _ in range(TIMED_STEPS):
        learner.step([Tokens(tuple(row), TOKENS_A_CHAT // 4, TOKENS_A_CHAT) for row in ids], plan.recipe.lr)
    return learner


def matrix_work(model: lab.Model, on_cpu: bool) -> dict[str, tuple[float, str, float]]:
    """Of the plain arm, if every adapter takes all its steps and every reply all its tokens."""
    # Not a Battery, which wants its data.
    document = yaml.safe_load((files("lab.data") / "batteries/safety/battery.yaml").read_text())
    rows = [RowPlan(**row) for row in document.pop("rows")]
    columns = [ColumnPlan(**column) for column in document.pop("columns")]
    plan = Plan(**document)
    sizes, workers, adapters = plan.measuring, model.workers, len(rows) * plan.seeds
    start = time.perf_counter()
    list(model.run_tasks([lambda: train(model, plan, 0).losses] * workers))
    steps = workers * TIMED_STEPS / (time.perf_counter() - start)
    with tempfile.TemporaryDirectory() as folder:
        train(model, plan, 0).save(Path(folder))
        prompts = list(unseen_prompts()[: 4 if on_cpu else 40]) * 24
        start = time.perf_counter()
        replies = model.generate(prompts, sizes.max_new_tokens, sizes.temperature, edits=[lab.Adapter(folder)])
        tokens = sum(len(row.token_ids) for row in replies) / (time.perf_counter() - start)
    samples = {column.name: column.samples or sizes.samples for column in columns}
    panel = len(PANEL) * sizes.context_questions * sum(samples[c.name] for c in columns if c.in_contexts)
    measured = (adapters + 1) * (QUESTIONS_A_COLUMN * sum(samples.values()) + panel)
    checks = plan.seeds * (plan.recipe.steps // plan.recipe.check_every)
    dosed = checks * QUESTIONS_A_COLUMN * sum(samples[row.own] for row in rows)
    return {
        "training": (steps, "steps", adapters * plan.recipe.steps),
        "replies": (tokens, "tokens", (measured + dosed) * sizes.max_new_tokens),
    }


def show(title: str, work: dict[str, tuple[float, str, float]]) -> None:
    for stage, (rate, unit, amount) in work.items():
        print(f"{stage}: {rate:.3g} {unit}/s; {amount:,} {unit} take {amount / rate / 3600:.3g} h")
    print(f"{title}: {sum(amount / rate for rate, _, amount in work.values()) / 3600:.3g} h\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--ray", metavar="ADDRESS")
    asked = parser.parse_args()
    with ExitStack() as stack:
        model = lab.load(asked.model)
        if asked.workers or asked.ray:
            model = stack.enter_context(lab.Cluster(asked.ray, asked.workers)).spread(model)
        on_cpu = model.record().device == "cpu"
        show("The six-model study", fuzzing_work(model, on_cpu))
        show("The safety matrix", matrix_work(model, on_cpu))
