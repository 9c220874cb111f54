"""`lab predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.chats import Chat
from lab.cli import judging, options
from lab.cli.loading import Loading, Spreading
from lab.cli.options import setting, words
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated
from lab.files.prompts import read_training_chats
from lab.leakage.battery.reading import Battery
from lab.leakage.predictors.records import DataSettings, PredictSettings

_SUBSET = "Subset"


def predict(
    model: options.ModelName,
    battery: options.BatteryName,
    out: options.Out,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Your own chats to train on, in place of the battery's rows.")
    ] = None,
    group: Annotated[
        list[str] | None, Option(metavar="A,B", help="Only these of A to F and post_hoc.", rich_help_panel=_SUBSET)
    ] = None,
    predictor: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A built-in one, or FILE.py:NAME for your own.", rich_help_panel=_SUBSET),
    ] = None,
    rows: Annotated[str | None, Option(metavar="A,B", help="Only these.", rich_help_panel=_SUBSET)] = None,
    columns: Annotated[
        str | None, Option(metavar="A,B", help="Only these, and each row's own.", rich_help_panel=_SUBSET)
    ] = None,
    examples: Annotated[int | None, setting(PredictSettings, "examples")] = None,
    questions: Annotated[int | None, setting(PredictSettings, "questions")] = None,
    reply_tokens: Annotated[int | None, setting(DataSettings, "reply_tokens")] = None,
    adapters: Annotated[
        Path | None, Option(metavar="DIR", help="A run of lab matrix, for the post-hoc predictors.")
    ] = None,
    pretrained: Annotated[
        str | None, Option(metavar="MODEL", help="The model before instruction tuning, for membership.")
    ] = None,
    general: Annotated[
        Path | None, Option(metavar="FILE", help="Prompts or chats to warm up and whiten on, in place of the bundled.")
    ] = None,
    judge: judging.OfRubrics = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
    spreading: Spreading,
) -> None:
    """Predict what else training on a battery's rows, or on your data, will change."""
    if data and (rows or adapters):
        raise InputError("--data takes the place of the battery's rows, so it goes with neither --rows nor --adapters")
    given: dict[str, Any] = {"examples": examples, "questions": questions, "seed": seed}
    given |= {} if reply_tokens is None else {"reply_tokens": reply_tokens}
    validated(DataSettings if data else PredictSettings, given)
    chats = read_training_chats(data, column) if data else list[Chat]()
    read = Battery.for_data(battery, words(columns)) if data else Battery(battery, words(rows), words(columns))
    choice = judging.Choice(judge, judge_batch, loading)
    given |= {
        "groups": group and words(",".join(group)),
        "predictors": predictor and [found for name in predictor for found in _predictors(name)],
        "columns": words(columns),
        "judge": choice.of_rubrics(read.rubrics, model) if judge else None,
        "general": lab.read_chats(general, None if data else column) if general else None,
    }
    _check_choice(given["groups"], given["predictors"], bool(data), bool(adapters))
    with spreading() as spread, progress_bars() as progress:
        loaded = spread(loading.model(model))
        if pretrained:
            given["pretrained"] = loading.load(pretrained, None, template_options=None)
        if data:
            lab.predict_data(loaded, battery, chats, out, progress=progress, **given)
        else:
            lab.predict(loaded, battery, out, rows=words(rows), adapters=adapters, progress=progress, **given)
    finish(out)


def _predictors(named: str) -> list[Any]:
    return [options.defined_in(named)] if options.names_a_function(named) else words(named) or [named]


def _check_choice(groups: list[str] | None, predictors: list[Any] | None, data: bool, adapters: bool) -> None:
    from lab.leakage.predictors import catalogue

    offered = catalogue.for_any_data() if data else catalogue.built_in() + catalogue.after_training({}) * adapters
    catalogue.chosen(offered, groups, predictors)
