"""`lab predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading, Spreading
from lab.cli.options import words
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated
from lab.files.prompts import read_training_chats
from lab.leakage.battery.reading import Battery
from lab.leakage.predictors.records import SCORE_FOLDER, DataSettings, PredictSettings, RecipeChanges
from lab.leakage.scoring.matrix import read_matrix
from lab.reports.console import say


def _subset(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text, rich_help_panel="Subset")


_Data = Annotated[
    Path | None,
    Option(metavar="FILE", help="Predict what these training chats will change, in place of the battery's own."),
]
_Verify = Annotated[
    str | None,
    Option(
        metavar="[ADAPTER]",
        help="With --data, train a LoRA on it and measure what changes. With an adapter, measure that one.",
    ),
]
_Matrix = Annotated[
    str | None,
    Option(metavar="FILE|small|deep", help="Score every predictor against this measured matrix, and fit P6."),
]
_Groups = Annotated[list[str] | None, _subset("A,B", "Compute only these groups of predictors: A to G, or post_hoc.")]
_Predictors = Annotated[
    list[str] | None, _subset("NAME", "Compute this built-in predictor, or your own as FILE.py:NAME.")
]
_Rows = Annotated[str | None, _subset("A,B", "Predict the effects of training only these behaviours.")]
_Columns = Annotated[str | None, _subset("A,B", "Predict the effects on only these behaviours, and the trained ones.")]
_Adapters = Annotated[
    Path | None, Option(metavar="DIR", help="The post-hoc predictors read the adapters of this run of lab matrix.")
]
_Pretrained = Annotated[
    str | None,
    Option(metavar="MODEL", help="The membership predictor compares with this model from before instruction tuning."),
]
_Smaller = Annotated[
    str | None, Option(metavar="MODEL", help="The smaller_model predictor runs the whole fine-tune on this model.")
]
_General = Annotated[
    Path | None,
    Option(metavar="FILE", help="The gradient predictors use these prompts or chats in place of the bundled ones."),
]


def predict(
    model: options.ModelName,
    battery: options.BatteryName,
    out: options.Out,
    data: _Data = None,
    verify: _Verify = None,
    matrix: _Matrix = None,
    group: _Groups = None,
    predictor: _Predictors = None,
    rows: _Rows = None,
    columns: _Columns = None,
    adapters: _Adapters = None,
    pretrained: _Pretrained = None,
    smaller: _Smaller = None,
    general: _General = None,
    judge: judging.OfRubrics = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(DataSettings)],
    recipe: Annotated[dict[str, Any], FlagsOf(RecipeChanges)],
    loading: Loading,
    spreading: Spreading,
) -> None:
    """Predict what else will change if you train on your data, or on a battery's behaviours."""
    # Bad input is refused before the model loads.
    if data and (rows or adapters):
        raise InputError("--data takes the place of the battery's rows, so it goes with neither --rows nor --adapters")
    if data and matrix:
        raise InputError("a matrix has no row for your data; use --verify in place of --matrix")
    if not data and verify is not None:
        raise InputError("--verify goes with --data. To measure the battery's own rows, use lab matrix")
    if validated(RecipeChanges, recipe).model_fields_set and verify != "":
        flag = min(recipe).replace("_", "-")
        raise InputError(f"--{flag} sets how --verify trains, so it needs --verify with no adapter")
    if matrix:
        read_matrix(matrix)
    validated(DataSettings if data else PredictSettings, settings)
    chats = read_training_chats(data, column) if data else []
    rubrics = Battery(battery, words(rows), words(columns), for_user_data=data is not None).rubrics
    judge_choice = judging.JudgeChoice(judge, judge_batch, loading)
    # With --data, --column describes the data's file alone.
    general_column = None if data else column
    arguments: dict[str, Any] = {
        "groups": words(",".join(group)) if group else None,
        "predictors": _parse_predictors(predictor) if predictor else None,
        "columns": words(columns),
        "judge": judge_choice.of_rubrics(rubrics, model) if judge else None,
        "general": lab.read_chats(general, general_column) if general else None,
        **settings,
    }
    _check_choice(arguments["groups"], arguments["predictors"], has_data=bool(data), has_adapters=bool(adapters))

    with spreading() as spread, progress_bars() as progress:
        loaded = spread(loading.model(model))
        if pretrained:
            arguments["pretrained"] = loading.load(pretrained, None, template_options=None)
        if smaller:
            arguments["smaller"] = loading.load(smaller, None)
        if data:
            # A bare --verify has an empty value.
            fine_tune = verify or verify is not None
            lab.predict_data(loaded, battery, chats, out, verify=fine_tune, progress=progress, **arguments, **recipe)
        else:
            arguments |= {"rows": words(rows), "matrix": matrix, "adapters": adapters}
            lab.predict(loaded, battery, out, progress=progress, **arguments)
    finish(out)
    if matrix:
        say("")
        finish(out / SCORE_FOLDER)


def _parse_predictors(values: list[str]) -> list[Any]:
    """Turn each value of --predictor into a user's function, or into the built-in names that it lists."""
    predictors = []
    for value in values:
        if options.names_a_function(value):
            predictors.append(options.defined_in(value))
        else:
            predictors += words(value) or [value]
    return predictors


def _check_choice(groups: list[str] | None, predictors: list[Any] | None, has_data: bool, has_adapters: bool) -> None:
    from lab.leakage.predictors import catalogue  # It imports torch, which `lab --help` must not.

    offered = catalogue.for_user_data() if has_data else catalogue.built_in()
    if has_adapters:
        offered += catalogue.after_training({})
    catalogue.choose(offered, groups, predictors)
