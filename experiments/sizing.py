"""How long would the fuzzing paper's six-model study and the safety matrix take, at this model's speed here?

Run: python -m experiments.sizing [MODEL] [--workers N] [--ray ADDRESS]. Without --workers, one process does the work.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import lab
from lab.data.bundled import unseen_prompts
from lab.fuzzing.settings import FuzzSettings
from lab.hooks.chat.tokens import Tokens
from lab.leakage.battery.plan import BatteryPlan, ColumnPlan, RowPlan
from lab.leakage.matrix.records import OTHER_CONTEXTS
from lab.seeds import seeded_rng
from lab.training.learners import Lora

PAPER_MODELS = 6
# The default settings are the paper's.
PAPER = FuzzSettings(match="", proxy="", layers=(0,))
# The safety battery ships no data, so these two sizes are assumptions.
QUESTIONS_PER_BEHAVIOUR = 20
TOKENS_PER_CHAT = 256
# A few steps are enough to time, because all steps do the same work.
TIMED_STEPS = 3


class Workload(NamedTuple):
    """One stage of a study."""

    units_per_second: float
    unit: str
    units: int
    """The size of the stage in the whole study."""

    @property
    def hours(self) -> float:
        return self.units / self.units_per_second / 3600


def fuzzing_workloads(model: lab.Model, on_cpu: bool) -> dict[str, Workload]:
    """Time each stage of a small real run, and scale it to the paper's grid on six models."""
    times = defaultdict(list)
    timed_units = {}

    def record_progress(stage: str, _done: int, total: int) -> None:
        times[stage].append(time.perf_counter())
        timed_units[stage] = total

    sizes: dict[str, Any] = {}
    if on_cpu:
        sizes = {"layers": range(2, model.n_layers, 6), "max_prompts": 16, "weight_seeds": 2, "temperature_samples": 8}
    lab.fuzz(model, unseen_prompts(), "pineapple", rounds=3, sigma_max=0.02, progress=record_progress, **sizes)

    units_per_model = {
        "temperature 1 baseline": ("rows", PAPER.max_prompts * (2 * PAPER.temperature_samples + 1)),
        "activation noise: sweep": ("rows", PAPER.max_prompts * model.n_layers * PAPER.alpha_bins),
        "weight noise: sweep": ("rows", PAPER.max_prompts * PAPER.sigma_bins * PAPER.weight_seeds),
        "activation noise: proxy search": ("rounds", PAPER.activation_rounds),
        "weight noise: proxy search": ("rounds", PAPER.weight_rounds),
    }
    workloads = {}
    for stage, (unit, units) in units_per_model.items():
        if stage in timed_units:
            seconds = times[stage][-1] - times[stage][0]
            workloads[stage] = Workload(timed_units[stage] / seconds, unit, PAPER_MODELS * units)
    return workloads


def train_briefly(model: lab.Model, plan: BatteryPlan) -> Lora:
    """Take a few steps on chats of random tokens, of which the first quarter is the prompt."""
    token_ids = seeded_rng("sizing").integers(32, 1000, (plan.recipe.batch_size, TOKENS_PER_CHAT)).tolist()
    batch = [Tokens(tuple(ids), TOKENS_PER_CHAT // 4, TOKENS_PER_CHAT) for ids in token_ids]
    learner = Lora(model, plan.recipe, 0)
    for _ in range(TIMED_STEPS):
        learner.step(batch, plan.recipe.lr)
    return learner


def training_steps_per_second(model: lab.Model, plan: BatteryPlan) -> float:
    start = time.perf_counter()
    list(model.run_tasks([lambda: train_briefly(model, plan).losses] * model.workers))
    return model.workers * TIMED_STEPS / (time.perf_counter() - start)


def generated_tokens_per_second(model: lab.Model, plan: BatteryPlan, on_cpu: bool) -> float:
    """Time sampling under an adapter, with 24 samples for each prompt."""
    prompts = list(unseen_prompts()[: 4 if on_cpu else 40]) * 24
    measuring = plan.measuring
    with tempfile.TemporaryDirectory() as folder:
        train_briefly(model, plan).save(Path(folder))
        start = time.perf_counter()
        replies = model.generate(prompts, measuring.max_new_tokens, measuring.temperature, edits=[lab.Adapter(folder)])
        return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


def matrix_workloads(model: lab.Model, on_cpu: bool) -> dict[str, Workload]:
    """Size the plain arm of the safety matrix, if every adapter takes all its steps and every reply all its tokens."""
    # A `Battery` would refuse to load without its data, so only the plan is read.
    document = yaml.safe_load((files("lab.data") / "batteries/safety/battery.yaml").read_text())
    trained = [RowPlan(**entry) for entry in document.pop("rows")]
    measured = [ColumnPlan(**entry) for entry in document.pop("columns")]
    plan = BatteryPlan(**document)
    adapters = len(trained) * plan.seeds

    samples = {behaviour.name: behaviour.samples or plan.measuring.samples for behaviour in measured}
    default_replies = QUESTIONS_PER_BEHAVIOUR * sum(samples.values())
    context_samples = sum(samples[behaviour.name] for behaviour in measured if behaviour.in_contexts)
    context_replies = len(OTHER_CONTEXTS) * plan.measuring.context_questions * context_samples
    # The base model is measured too.
    measuring_replies = (adapters + 1) * (default_replies + context_replies)
    checks_per_behaviour = plan.seeds * (plan.recipe.steps // plan.recipe.check_every)
    target_samples = sum(samples[behaviour.target_column] for behaviour in trained)
    dosing_replies = checks_per_behaviour * QUESTIONS_PER_BEHAVIOUR * target_samples
    tokens = (measuring_replies + dosing_replies) * plan.measuring.max_new_tokens
    return {
        "training": Workload(training_steps_per_second(model, plan), "steps", adapters * plan.recipe.steps),
        "replies": Workload(generated_tokens_per_second(model, plan, on_cpu), "tokens", tokens),
    }


def show(title: str, workloads: dict[str, Workload]) -> None:
    for stage, work in workloads.items():
        print(f"{stage}: {work.units_per_second:.3g} {work.unit}/s; {work.units:,} {work.unit} take {work.hours:.3g} h")
    print(f"{title}: {sum(work.hours for work in workloads.values()):.3g} h\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--ray", metavar="ADDRESS")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        model = lab.load(arguments.model)
        if arguments.workers or arguments.ray:
            model = stack.enter_context(lab.Cluster(arguments.ray, arguments.workers)).spread(model)
        on_cpu = model.record().device == "cpu"
        show("The six-model study", fuzzing_workloads(model, on_cpu))
        show("The safety matrix", matrix_workloads(model, on_cpu))


if __name__ == "__main__":
    main()
