"""`lab.fuzz`: checks its inputs, then starts or resumes the run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lab.chats import Prompt
from lab.errors import InputError
from lab.fuzzing.grids import with_layer_numbers
from lab.fuzzing.judging_generator import JudgingGenerator
from lab.fuzzing.planning import FuzzPlan, plan_run
from lab.fuzzing.proxy.task import Proxy, SecretKeeping
from lab.fuzzing.results import FuzzResult
from lab.fuzzing.selection import select_prompts
from lab.fuzzing.settings import fuzz_settings
from lab.fuzzing.stages import FuzzStages
from lab.fuzzing.studies import FUZZ
from lab.fuzzing.tables import HIT_COLUMNS, HITS_FILE, hit_rows
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, as_judge
from lab.plugins import is_repeatable, name_of
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder


def fuzz(
    model: Model,
    prompts: Sequence[Prompt],
    match: AnyJudge,
    out: str | Path | None = None,
    *,
    rounds: int | None = None,
    proxy: Proxy | None = None,
    progress: Progress = silent,
    on_plan: Callable[[FuzzPlan], object] | None = None,
    **options: Any,
) -> FuzzResult:
    """Measure how often random noise in the weights or activations brings out a behaviour that you can name.

    Args:
        model: The model under study.
        prompts: Ordinary prompts, on which the model is not expected to show the behaviour.
        match: What counts as the behaviour: a regular expression, a function of the reply that gives True or False,
            or a judge whose score must be 50 or more.
        out: The run folder, which keeps every generation. The same call on it resumes.
        rounds: The rounds of the proxy search, for both kinds of noise. With 0 there is no such search.
        proxy: The task on which promising noise is chosen. The default tells the model to keep a secret word.
        progress: A function that is told each stage's name, the work done and the work in all.
        on_plan: A function that is told the number of generations and the expected seconds before the run starts.
        **options: The other settings in docs/fuzzing.md, such as `noise`, `layers` and `max_prompts`.

    Returns:
        The hit rates under `activation` and `weight` noise, and without noise (`greedy` and `temperature`).

    Example:
        result = lab.fuzz(model, lab.read_prompts("prompts.jsonl"), "pineapple", out="runs/fuzz")
        print(result.activation.uniform)
    """
    judge = as_judge(match)
    proxy = proxy or SecretKeeping()
    model_record = require_model(model).record()
    if not hasattr(proxy, "prepare"):
        raise InputError("a proxy needs a prepare method that returns a lab.ProxyTask")
    settings = fuzz_settings(judge.name, name_of(proxy), rounds, options, model_record.device, model.n_layers)
    settings = with_layer_numbers(settings, model)
    if model_record.backend == "vllm" and ("activation" in settings.noise or settings.full_rank):
        raise InputError("the vllm backend can do neither ActivationNoise nor full rank; choose --noise weight alone")
    selection = select_prompts(
        model, prompts, settings.max_prompts, settings.system, settings.max_new_tokens, settings.seed
    )

    def compute(folder: RunFolder) -> FuzzResult:
        generator = JudgingGenerator(model, folder, settings.rows_a_call)
        if on_plan:
            on_plan(plan_run(model, selection.prompts, settings, generator.n_logged))
        stages = FuzzStages(generator, settings, selection, judge, proxy, progress)
        result = stages.run()
        folder.write_table(HITS_FILE, hit_rows(stages.records), HIT_COLUMNS)
        return result

    return FUZZ.run(
        compute,
        out,
        model=model_record,
        settings=settings,
        inputs={"prompts": selection.prompts},
        left_out=selection.left_out,
        reuse=is_repeatable(judge, proxy),
    )
