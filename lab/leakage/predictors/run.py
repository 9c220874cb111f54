"""`lab.predict`: it resumes at the predictor where it stopped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lab.chats import Chat
from lab.errors import InputError, validated
from lab.hooks.model import Model, require_model
from lab.judges.sampling import Sampler
from lab.judges.verdicts import judges_hash
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.verdicts import JudgeOf, judges_by_rubric
from lab.leakage.predictors import post_hoc
from lab.leakage.predictors.catalogue import POST_HOC, Entrant, Predictor, after_training, built_in, chosen
from lab.leakage.predictors.materials import Materials
from lab.leakage.predictors.parts import PARTS, compute_all
from lab.leakage.predictors.records import Computed, Part, PredictResult, PredictSettings
from lab.leakage.predictors.values import lines
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, RunFolder, writing
from lab.runs.manifest import Manifest, content_hash

PREDICTIONS, CHATS = "predictions.csv", "rows.csv"


def predict(
    model: Model,
    battery: str | Path,
    out: str | Path,
    *,
    groups: Sequence[str] | None = None,
    predictors: Sequence[str | Predictor] | None = None,
    rows: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    adapters: str | Path | None = None,
    pretrained: Model | None = None,
    judge: JudgeOf | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> PredictResult:
    """Write `predictions.csv` for `lab.score`. `predictors` are names, or functions of (model, row, column).

    `adapters` is a run of `lab.matrix`, for the post-hoc ones. `options` are `examples`, `questions` and `seed`.
    """
    settings, blind = validated(PredictSettings, options), Battery(battery, rows, columns).blinded()
    entrants = chosen(_offered(require_model(model), adapters, blind), groups, predictors)
    inputs = {"adapters": content_hash(adapters and RunFolder(adapters).read_json(RESULT))}
    given = Given(model, blind, settings, judge, general, pretrained)
    with predicting("predict", given, entrants, out, progress, inputs) as (materials, parts):
        computed = [_computed(entrant, part) for entrant, part in parts]
        folder = materials.sampler.folder
        folder.write_result(PredictResult(rows=[*blind.rows], columns=[*blind.columns], predictors=computed))
        return folder.result(PredictResult)


class Given(NamedTuple):
    model: Model
    blind: Battery
    settings: PredictSettings
    judge: JudgeOf | None
    general: Sequence[Chat | str] | None
    pretrained: Model | None


@contextmanager
def predicting(
    kind: str, given: Given, entrants: Sequence[Entrant], out: str | Path, progress: Progress, inputs: dict[str, Any]
) -> Iterator[tuple[Materials, list[tuple[Entrant, Part]]]]:
    """Holds the run folder, with the predictions written."""
    model, blind, settings, judge, general, pretrained = given
    _check_models(model, pretrained)
    judges = _judges(blind, judge)
    about = {"battery": blind.plan.name, "rows": [*blind.rows], "columns": [*blind.columns]}
    about["predictors"] = [entrant.name for entrant in entrants]
    inputs = inputs | {
        "battery's materials": _hash(blind),
        "judges": judges_hash(judges.values()),
        "general chats": content_hash(general),
        "pretrained weights": pretrained.describe().fingerprint if pretrained else "",
        "pretrained model's contents": pretrained.checksum() if pretrained else "",
    }
    manifest = Manifest(kind=kind, settings=settings.model_dump() | about, model=model.record(), inputs=inputs)
    with writing(out, manifest, [PREDICTIONS, PARTS, CHATS]) as folder:
        # A user's function may have changed since the last run.
        folder.drop_result()
        sampler = Sampler(model, folder, blind.plan.measuring.max_new_tokens, 0.0, settings.seed, silent)
        materials = Materials(sampler, blind, settings, judges.__getitem__ if judge else None, general, pretrained)
        folder.record_left_out(materials.left_out)
        # A user's data is one row, whose passes this process reads again, so only their rows go to the workers.
        parts = compute_all(entrants, materials, progress, by_workers=kind == "predict" and model.workers > 1)
        table = (line for entrant, part in parts for line in lines(entrant, part, materials, entrant.group == POST_HOC))
        folder.write_table(PREDICTIONS, table)
        yield materials, parts


def _check_models(model: Model, pretrained: Model | None) -> None:
    if model.tokenizer is None:
        raise InputError("predictors need a model with a tokenizer")
    sibling = pretrained and require_model(pretrained).tokenizer
    if pretrained and not (sibling and sibling.get_vocab() == model.tokenizer.get_vocab()):
        raise InputError("the pretrained sibling must have the model's own vocabulary")


def _offered(model: Model, matrix: str | Path | None, battery: Battery) -> list[Entrant]:
    """Only the post-hoc predictors are handed the adapters."""
    offered = built_in()
    for row in battery.rows.values():
        if unknown := set(row.plan.selected_by) - {entrant.name for entrant in offered}:
            raise InputError(f"the row {row.plan.name!r} is selected_by {min(unknown)!r}, which is no predictor")
    if matrix is None:
        return offered
    return offered + after_training(post_hoc.find_adapters(matrix, model.describe(), battery))


def _judges(battery: Battery, judge: JudgeOf | None) -> dict[str, Any]:
    if not (judge is None or callable(judge)):
        raise InputError("judge is a function that makes a judge from a rubric, as lab.ClaudeJudge does")
    return judges_by_rubric(battery, judge)


def _hash(blind: Battery) -> str:
    rows = [(row.plan.model_dump(), row.chats, row.demonstrations) for row in blind.rows.values()]
    columns = [(c.plan.model_dump(), c.questions, c.demonstrations) for c in blind.columns.values()]
    return content_hash([blind.plan.model_dump(), blind.questions, rows, columns])


def _computed(entrant: Entrant, part: Part) -> Computed:
    values = [value for own in part.values.values() for value in own]
    reasons = Counter(value for value in values if isinstance(value, str))
    return Computed(
        name=entrant.name,
        group=entrant.group,
        variants=len(part.values),
        coverage=1 - reasons.total() / len(values),
        reasons=dict(reasons.most_common()),
        failure=part.failure,
        seconds=part.seconds,
    )
