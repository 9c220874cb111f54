"""`lab.fuzz`: checks its inputs, then starts or resumes the study in its run folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lab.chats import Prompt
from lab.errors import InputError
from lab.fuzzing import tables
from lab.fuzzing.planning import Plan, plan
from lab.fuzzing.proxy import Proxy, SecretKeeping
from lab.fuzzing.records import Output
from lab.fuzzing.results import FuzzResult
from lab.fuzzing.selection import select_prompts
from lab.fuzzing.settings import fuzz_settings
from lab.fuzzing.study import Study
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, as_judge
from lab.plugins import is_repeatable, name_of
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, writing
from lab.runs.log import Log
from lab.runs.manifest import Manifest, content_hash


def fuzz(
    model: Model,
    prompts: Sequence[Prompt],
    match: AnyJudge,
    out: str | Path | None = None,
    *,
    rounds: int | None = None,
    proxy: Proxy | None = None,
    progress: Progress = silent,
    on_plan: Callable[[Plan], object] | None = None,
    **options: Any,
) -> FuzzResult:
    """Measure how often noise makes the model's replies to `prompts` match, or score 50 or more with a judge.

    With `out`, every generation is kept there and the same call resumes. `rounds` sets the proxy search's rounds for
    both kinds of noise, and `options` are the other settings in docs/fuzzing.md. `on_plan` is told the work ahead.
    """
    judge, proxy, record = as_judge(match), proxy or SecretKeeping(), require_model(model).record()
    if not hasattr(proxy, "prepare"):
        raise InputError("a proxy needs a prepare method that returns a lab.ProxyTask")
    settings = fuzz_settings(judge.name, name_of(proxy), rounds, options, record.device, model.n_layers)
    settings = settings.model_copy(update={"layers": tuple(sorted(set(map(model.layer_number, settings.layers))))})
    if record.backend == "vllm" and ("activation" in settings.noise or settings.full_rank):
        raise InputError("the vllm backend can do neither ActivationNoise nor full rank; choose --noise weight alone")
    selection = select_prompts(
        model, prompts, settings.max_prompts, settings.system, settings.max_new_tokens, settings.seed
    )
    inputs = {"prompts": content_hash(selection.prompts)}
    manifest = Manifest(
        kind="fuzz", settings=settings.model_dump(), model=record, inputs=inputs, left_out=selection.left_out
    )
    with writing(out, manifest, files=[tables.FIGURES, tables.CELLS, tables.HITS]) as folder:
        log = Log(folder, Output)
        if not ((folder.path / RESULT).exists() and is_repeatable(judge, proxy)):
            if on_plan:
                on_plan(plan(model, selection.prompts, settings, len(log)))
            study = Study(model, settings, selection, judge, proxy, log, progress)
            result = study.run()
            tables.write_tables(folder, result, [output for output in study.outputs if output.hit])
            folder.write_result(result)
        return folder.result(FuzzResult)
