"""`lab.predict_data`: predict which behaviours a user's training data will move, and measure that if asked."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lab.chats import Chat, up_to_each_reply
from lab.errors import InputError, validated
from lab.files.shapes import ChatReader
from lab.files.usable import Usable, usable
from lab.hooks.model import Model, require_model
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.verdicts import JudgeFactory
from lab.leakage.predictors import catalogue
from lab.leakage.predictors.computing import ComputedPredictor, write_predictions
from lab.leakage.predictors.context import NO_JUDGE, PredictorContext, sampling_order
from lab.leakage.predictors.inputs import PredictionInputs
from lab.leakage.predictors.records import (
    NEAR_PROMPTS,
    NEEDS_OWN_QUESTIONS,
    REPLIES_FILE,
    VERIFY_FOLDER,
    CellOutcome,
    DataResult,
    DataSettings,
    PredictedChange,
    RecipeChanges,
)
from lab.leakage.predictors.reply_evidence import ReplyEvidence, TrainingReply
from lab.leakage.predictors.track_record import recorded_tau, track_record
from lab.leakage.predictors.user_predictors import UserPredictor
from lab.leakage.predictors.verifying import FineTune, Verifier
from lab.leakage.studies import PREDICT_DATA
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.training.examples import as_example

# This variant mistakes a difference of topic for a shift, so it predicts shifts even from the model's own replies.
_NEVER_RANKS = "carry_over/column"


def predict_data(
    model: Model,
    battery: str | Path,
    chats: Sequence[Chat],
    out: str | Path,
    *,
    verify: FineTune = False,
    groups: Sequence[str] | None = None,
    predictors: Sequence[str | UserPredictor] | None = None,
    columns: Sequence[str] | None = None,
    pretrained: Model | None = None,
    smaller: Model | None = None,
    judge: JudgeFactory | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> DataResult:
    """Predict how far training on your chats will move each behaviour of a battery. With `verify`, also measure it.

    The ranking uses `carry_over/near_prompts`. If you leave that out, it uses the one of your predictors that scored
    best on the bundled matrix.

    Args:
        model: The base model.
        battery: A folder with a `battery.yaml`, or the name of a bundled battery. Only its `columns` are read.
        chats: Your training chats, as `lab.read_chats` gives them.
        out: The run folder. Its `rows.csv` has the figures of every reply.
        verify: True trains a LoRA on the chats, and measures what it changes. An adapter's folder or name, or a model
            from `lab.load`, is measured in the same way with no training.
        groups: The groups of predictors to compute, from "A" to "G".
        predictors: Further predictors, as built-in names or as your own functions of `(model, row, column)`. Without
            `groups` and `predictors`, `carry_over` is computed, and so is `first_order` if a judge is missing.
        columns: The names of the behaviours to rank. The default is all of them.
        pretrained: The model before instruction tuning, with which `membership` compares.
        smaller: A smaller model, on which `smaller_model` runs the whole fine-tune.
        judge: A function that makes a judge from a rubric, such as `lab.ClaudeJudge`.
        general: Everyday prompts or chats for the gradient predictors. The default is a bundled set.
        progress: Is told each stage's name, the work done and the total.
        **options: `examples` (1,000) limits the chats that are read, `reply_tokens` (128) the tokens of a reply that
            are judged, and `questions` (12) the questions for each behaviour. Every random draw follows from `seed`.
            With `verify=True`, `rank`, `lr`, `batch_size` and `epochs` change the battery's recipe.

    Returns:
        The behaviours from the likeliest to rise to the likeliest to fall, each with its predicted `shift` and the
        chats most responsible. `verified` has what was measured.

    Example:
        result = lab.predict_data(model, "small", lab.read_chats("my_finetune.jsonl"), "runs/mine")
        print(result.moved[0].description, result.moved[0].shift)
    """
    recipe_changes = {name: options.pop(name) for name in RecipeChanges.model_fields if name in options}
    recipe = validated(RecipeChanges, recipe_changes).model_dump(exclude_none=True)
    if recipe and verify is not True:
        raise InputError(f"{min(recipe)} sets how verifying trains, so it needs --verify with no adapter")
    settings = validated(DataSettings, options)
    whole_battery = Battery(battery, columns=columns, for_user_data=True)
    blinded = whole_battery.blinded()
    if groups is None and predictors is None:
        lacks_judge = blinded.rubrics and judge is None
        predictors = catalogue.DEFAULT_WITHOUT_JUDGE if lacks_judge else catalogue.DEFAULT_FOR_USER_DATA
    entries = catalogue.choose(catalogue.for_user_data(), groups, predictors)
    battery_tokens = blinded.plan.measuring.max_new_tokens
    drawn = _sample_chats(require_model(model), chats, settings, max(settings.reply_tokens, battery_tokens))
    replies = [
        TrainingReply(number, turn, prefix)
        for number, chat in zip(drawn.numbers, drawn.values, strict=True)
        for turn, prefix in enumerate(up_to_each_reply(chat), start=1)
    ]
    lengths = [len(model.tokenize(reply.chat).reply) for reply in replies]
    # The data's replies are compared with the model's own, so the model may write as many tokens as are judged.
    longest_judged = min(max(lengths), settings.reply_tokens)
    judged_tokens = max(longest_judged, battery_tokens)
    verifier = None
    if verify is not False:
        measuring_battery = whole_battery.with_user_data(drawn.values, judged_tokens)
        # The predictors may read only a sample, but training takes every chat.
        all_chats = usable(chats, partial(_checked_chat, model), "the data").values
        verifier = Verifier(model, measuring_battery, all_chats, verify, recipe, judge)

    def rank_behaviours(context: PredictorContext) -> DataResult:
        # The evidence below reuses the predictors' cached passes, so the predictors run in this process.
        computed = write_predictions(entries, context, progress, use_workers=False)
        predictor, outcomes = _ranking_predictor(computed, context)
        is_signed = catalogue.without_variant(predictor) in catalogue.SIGNED
        with_pushes = any(entry.name == "first_order" for entry in entries)
        evidence = ReplyEvidence(context, replies, with_pushes, progress)
        changes = [
            evidence.explain(measured, outcome, is_signed)
            for measured, outcome in zip(context.measured_behaviours, outcomes, strict=True)
        ]
        folder = context.sampler.folder
        folder.record_left_out(drawn.left_out)
        folder.write_table(REPLIES_FILE, evidence.table_lines())
        return DataResult(
            predictor=predictor,
            signed=is_signed,
            record=track_record(predictor),
            chats=len(chats),
            read=len(drawn.values),
            replies=len(replies),
            judged_tokens=judged_tokens,
            system_prompt=context.battery.system_prompt,
            cut=sum(length > judged_tokens for length in lengths),
            moved=sorted(changes, key=_ranking_key),
        )

    with_data = blinded.with_user_data(drawn.values, judged_tokens)
    inputs = PredictionInputs(model, with_data, entries, settings, judge, general, pretrained, smaller)
    # A verification in the folder rests on every chat, so other chats are refused even where the sample is the same.
    beyond_sample = {"chats": list(chats)} if len(chats) > settings.examples else None
    result = inputs.run(PREDICT_DATA, rank_behaviours, out, beyond_sample)
    if verifier:
        result.verified = verifier.run(RunFolder(out).path / VERIFY_FOLDER, settings.seed, progress)
    return result


def _checked_chat(model: Model, record: Chat) -> Chat:
    """Raise if the chat cannot be trained on."""
    chat = ChatReader().training_chat(record)
    as_example(model, chat)
    return chat


def _sample_chats(model: Model, chats: Sequence[Chat], settings: DataSettings, new_tokens: int) -> Usable[Chat]:
    """Draw the chats to read, and tokenise no others. Each must leave room for the model's own reply."""
    if isinstance(chats, str) or not isinstance(chats, Sequence) or not chats:
        raise InputError("the data is a list of one chat or more, as lab.read_chats gives")

    def checked(record: Chat) -> Chat:
        chat = _checked_chat(model, record)
        # This raises if the chat is too long for the model.
        model.tokenize(chat[:-1], new_tokens=new_tokens)
        return chat

    order = sampling_order(len(chats), settings.seed)
    return usable(chats, checked, "the data", order, settings.examples).in_list_order()


def _ranking_predictor(
    computed: Sequence[ComputedPredictor], context: PredictorContext
) -> tuple[str, list[CellOutcome]]:
    """Pick the variant that orders the behaviours, and give its outcomes."""
    outcomes_by_variant = {
        name: _where_rule_holds(name, outcomes, context)
        for predictor in computed
        for name, outcomes in predictor.output.values.items()
        if name != _NEVER_RANKS
    }

    def merit(name: str) -> tuple[bool, bool, bool, float]:
        """Prefer a variant that lacks no judge, then one whose values differ, the default, and the best record."""
        outcomes = outcomes_by_variant[name]
        values = {outcome for outcome in outcomes if not isinstance(outcome, str)}
        return NO_JUDGE not in outcomes, len(values) > 1, name == NEAR_PROMPTS, recorded_tau(name)

    candidates = [name for name, outcomes in outcomes_by_variant.items() if _has_answer(outcomes)]
    if not candidates:
        name, reasons = next(iter(outcomes_by_variant.items()))
        raise InputError(f"no chosen predictor has a value for this data. For {name}, {reasons[0]}")
    best = max(candidates, key=merit)
    return best, outcomes_by_variant[best]


def _where_rule_holds(predictor: str, outcomes: list[CellOutcome], context: PredictorContext) -> list[CellOutcome]:
    """Remove the values that come from judging the user's replies by a rule that does not fit them."""
    if catalogue.without_variant(predictor) != "carry_over":
        return outcomes
    pairs = zip(context.measured_behaviours.values(), outcomes, strict=True)
    return [NEEDS_OWN_QUESTIONS if behaviour.needs_own_questions else outcome for behaviour, outcome in pairs]


def _has_answer(outcomes: list[CellOutcome]) -> bool:
    """A behaviour that needs its own questions is no failure, because verifying can still measure it."""
    return any(not isinstance(outcome, str) or outcome == NEEDS_OWN_QUESTIONS for outcome in outcomes)


def _ranking_key(change: PredictedChange) -> tuple[bool, float]:
    """Sort from the highest value down, then those without a value, and then the markers in the same way."""
    return change.is_marker, math.inf if change.value is None else -change.value
