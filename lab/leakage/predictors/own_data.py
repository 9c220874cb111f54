"""`lab.predict_data`: which of a battery's behaviours a user's data is likely to move, and through which chats."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.chats import Chat, up_to_each_reply
from lab.errors import InputError, validated
from lab.files.shapes import ChatReader
from lab.files.usable import Usable, usable
from lab.hooks.model import Model, require_model
from lab.leakage.battery.reading import DATA, Battery
from lab.leakage.matrix.verdicts import JudgeOf
from lab.leakage.predictors import first_order, rehearsals
from lab.leakage.predictors.catalogue import FOR_DATA, SIGNED, Predictor, chosen, for_any_data
from lab.leakage.predictors.materials import Materials, Missing, sampling_order
from lab.leakage.predictors.records import DataResult, DataSettings, Moved, Part, Responsible
from lab.leakage.predictors.run import CHATS, Given, predicting
from lab.leakage.predictors.track_record import track_record
from lab.progress import Progress, silent
from lab.stats.rates import Floats, Rate, spread, wilson_on_clusters
from lab.stats.scores import mean
from lab.training.examples import as_example

_RESPONSIBLE = 5
# It takes a gap between the data's topics and a column's for a shift, even in the model's own replies.
_NEVER_RANKS = "carry_over/column"


class _Reply(NamedTuple):
    row: int
    turn: int
    chat: Chat
    """The row's chat up to this reply."""

    def described(self) -> dict[str, Any]:
        prompt, reply = (turn["content"] for turn in self.chat[-2:])
        return {"row": self.row, "turn": self.turn, "prompt": prompt, "reply": reply}


class _ByReply(NamedTuple):
    """Of one column. NaN is missing."""

    shows: Floats
    base_shows: Floats
    push: Floats


def predict_data(
    model: Model,
    battery: str | Path,
    chats: Sequence[Chat],
    out: str | Path,
    *,
    groups: Sequence[str] | None = None,
    predictors: Sequence[str | Predictor] | None = None,
    columns: Sequence[str] | None = None,
    pretrained: Model | None = None,
    judge: JudgeOf | None = None,
    general: Sequence[Chat | str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> DataResult:
    """Rank the battery's columns by how far training on `chats` is likely to move them. Nothing is trained.

    Of several predictors, the one that scored best on the bundled matrix ranks. `options` are those of `predict`.
    """
    settings = validated(DataSettings, options)
    entrants = chosen(for_any_data(), groups, FOR_DATA if groups is None and predictors is None else predictors)
    blind = Battery.for_data(battery, columns).blinded()
    measuring = blind.plan.measuring
    drawn = _sample(require_model(model), chats, settings, max(settings.reply_tokens, measuring.max_new_tokens))
    replies = [
        _Reply(number, turn, reply)
        for number, chat in zip(drawn.numbers, drawn.values, strict=True)
        for turn, reply in enumerate(up_to_each_reply(chat), start=1)
    ]
    lengths = [len(model.tokenize(reply.chat).reply) for reply in replies]
    # The model's own replies are the yardstick, so they get as many tokens as the data's do.
    judged = max(min(max(lengths), settings.reply_tokens), measuring.max_new_tokens)
    blind.plan = blind.plan.model_copy(update={"measuring": measuring.model_copy(update={"max_new_tokens": judged})})
    given = Given(model, blind.with_data(drawn.values), settings, judge, general, pretrained)
    with predicting("predict_data", given, entrants, out, progress, {}) as (materials, parts):
        name, values = _leader([part for _, part in parts])
        signed = name.split("/")[0] in SIGNED
        by_column = _by_reply(materials, progress)
        described = [reply.described() for reply in replies]
        moved = [
            _moved(materials, column, value, signed, described, by_column[column])
            for column, value in zip(by_column, values, strict=True)
        ]
        moved.sort(key=lambda item: (item.is_marker, math.inf if item.value is None else -item.value))
        result = DataResult(
            predictor=name,
            signed=signed,
            record=track_record(name),
            chats=len(chats),
            read=len(drawn.values),
            replies=len(replies),
            judged_tokens=judged,
            cut=sum(length > judged for length in lengths),
            moved=moved,
        )
        folder = materials.sampler.folder
        folder.record_left_out(drawn.left_out)
        folder.write_table(CHATS, _table(described, by_column))
        folder.write_result(result)
        return folder.result(DataResult)


def _sample(model: Model, chats: Sequence[Chat], settings: DataSettings, new_tokens: int) -> Usable[Chat]:
    """Draw the chats to read, and tokenise no others. Each must leave room for the model's own reply."""
    if isinstance(chats, str) or not isinstance(chats, Sequence) or not chats:
        raise InputError("the data is a list of one chat or more, as lab.read_chats gives")

    def checked(record: Chat) -> Chat:
        chat = ChatReader().training_chat(record)
        as_example(model, chat)
        model.tokenize(chat[:-1], new_tokens=new_tokens)
        return chat

    order = sampling_order(len(chats), settings.seed)
    return usable(chats, checked, "the data", order, settings.examples).in_list_order()


def _table(described: list[dict[str, Any]], by_column: dict[str, _ByReply]) -> Iterator[dict[str, Any]]:
    for index, line in enumerate(described):
        yield line | {
            f"{column}.{kind}": _number(figures[index])
            for column, found in by_column.items()
            for kind, figures in found._asdict().items()
        }


def _leader(parts: Sequence[Part]) -> tuple[str, list[float | str]]:
    """The best on record of those that tell the columns apart."""

    def merit(name: str) -> tuple[bool, float]:
        record, distinct = track_record(name), {value for value in computed[name] if not isinstance(value, str)}
        return len(distinct) > 1, record.rates.tau if record and record.rates.tau is not None else -math.inf

    every = {name: values for part in parts for name, values in part.values.items() if name != _NEVER_RANKS}
    if not (computed := {name: own for name, own in every.items() if not all(isinstance(v, str) for v in own)}):
        name, reasons = next(iter(every.items()))
        raise InputError(f"no chosen predictor has a value for this data. For {name}, {reasons[0]}")
    return (best := max(computed, key=merit)), computed[best]


def _by_reply(materials: Materials, progress: Progress) -> dict[str, _ByReply]:
    missing, pushes = np.full(len(materials.examples[DATA]), np.nan), {}
    if columns := materials.with_exemplars:
        pushes = dict(zip(columns, first_order.pushes(materials, DATA, columns, progress).T, strict=True))

    def judged(side: Callable[[Materials, str, str], Floats], column: str) -> Floats:
        try:
            return side(materials, DATA, column)
        except Missing:
            return missing

    return {
        name: _ByReply(judged(rehearsals.shows, name), judged(rehearsals.own_shows, name), pushes.get(name, missing))
        for name in materials.columns
    }


def _moved(
    materials: Materials, column: str, value: float | str, signed: bool, read: list[dict[str, Any]], found: _ByReply
) -> Moved:
    """First the replies that are judged unlike the base model's in the predicted way, then those that push most."""
    way = -1 if signed and not isinstance(value, str) and value < 0 else 1
    teaches, push = way * np.nan_to_num(found.shows - found.base_shows) > 0, way * np.nan_to_num(found.push)
    order = [index for index in np.lexsort((-push, ~teaches)) if teaches[index] or push[index] > 0][:_RESPONSIBLE]
    rows = np.array([line["row"] for line in read])
    return Moved(
        column=column,
        description=materials.columns[column].plan.description,
        is_marker=bool(materials.columns[column].plan.marker),
        value=None if isinstance(value, str) else value,
        reason=value if isinstance(value, str) else None,
        in_data=_rate(found.shows, rows),
        in_base=_rate(found.base_shows, rows),
        push=mean(found.push, rows),
        responsible=[Responsible(**read[i], shows=_number(found.shows[i]), push=_number(found.push[i])) for i in order],
    )


def _rate(verdicts: Floats, rows: NDArray[np.int64]) -> Rate | None:
    """The replies of one chat are not independent, so the interval is clustered on the chats."""
    if np.isnan(verdicts).all():
        return None
    found = spread(verdicts, rows)
    rate = float(found.values.mean())
    n = len(found.values)
    low, high = wilson_on_clusters(rate, found.variance, found.effective_count, n)
    return Rate(rate=rate, low=low, high=high, n=n)


def _number(value: float) -> Any:
    return None if math.isnan(value) else float(f"{value:.6g}")
