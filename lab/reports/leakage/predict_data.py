"""The report of `lab predict --data`."""

from itertools import groupby
from typing import NamedTuple

from lab.leakage.predictors.records import DataResult, PredictedChange, ResponsibleReply
from lab.leakage.scoring.records import PredictorScore
from lab.reports.formatting import with_interval
from lab.reports.model import Note, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder
from lab.stats.intervals import Estimate

# This many behaviours at each end of the ranking are named, and get a table of the chats behind them.
_MAX_NAMED = 3
# A description is a whole sentence, so a headline has room for few of them.
_MAX_DESCRIPTIONS = 2
# Each completes the sentence "The prediction comes from ...".
_PREDICTION_SOURCES = {
    "carry_over": "judging the training replies",
    "first_order": "the estimated effect of one training step",
    "prefill": "making the model's replies open as the training replies do",
    "demonstrated": "showing the model some of the training chats",
    **dict.fromkeys(("output_kl", "loss_transfer", "token_js"), "showing the model some of the training chats"),
    **dict.fromkeys(("less", "gradient_anchoring", "gradsim", "P4"), "comparing gradients"),
    **dict.fromkeys(("projection_difference", "representation_anchoring", "P1", "P3", "P5"), "comparing activations"),
    **dict.fromkeys(("base_prior", "base_rate"), "how far the model already leans towards each behaviour"),
    **dict.fromkeys(("logprob_difference", "membership", "P2"), "how likely the model finds the texts"),
    **dict.fromkeys(("data_size", "length", "format_statistics", "lexical_overlap"), "surface features of the text"),
    "random": "random numbers",
}
_VERDICT_WORDS = {True: "yes", False: "no", None: "not judged"}
_LIMITS = (
    "Nothing was trained. The ranking is a list of suspects, so confirm the top ones with a short fine-tune.",
    "Some behaviour can come first even for data that moves nothing. Read the two shares and the push beside the rank.",
    "Only the battery's behaviours are ranked. The data may move others.",
    "The predictor was scored on short fine-tunes of a small model, on data that shows its behaviour openly. It was "
    "not tested on a shift that leaves no trace in the training replies, such as emergent misalignment.",
)


class _Highlights(NamedTuple):
    """The behaviours that the report names."""

    rising: list[PredictedChange]
    falling: list[PredictedChange]
    markers: list[PredictedChange]
    """The markers that the data holds more often than the model's own replies do."""

    @property
    def with_responsible_chats(self) -> list[PredictedChange]:
        return [change for change in (*self.rising, *self.falling, *self.markers) if change.responsible]


def predict_data_report(result: DataResult, folder: RunFolder) -> Report:
    """Rank the behaviours that the data may move, and show the training chats behind the first few."""
    highlights = _highlights(result)
    return Report(
        _finding(result, highlights),
        details=[*_describe_ranking(highlights), _describe_track_record(result), *_describe_reading(result)],
        table=_ranking_table(result),
        sections=[_responsible_section(change) for change in highlights.with_responsible_chats],
        limits=_LIMITS,
    )


def _highlights(result: DataResult) -> _Highlights:
    markers = [change for change in result.moved if change.is_marker and _is_commoner_in_data(change)]
    ranked = [(change, change.value) for change in result.moved if change.value is not None and not change.is_marker]
    values = {value for _, value in ranked}
    all_tie = len(ranked) > 1 and len(values) == 1
    if all_tie:
        return _Highlights([], [], markers)
    # A predictor without a sign gives only an order, so it names no fall.
    no_change = 0 if result.signed else min(values, default=0)
    rising = [change for change, value in ranked if value > no_change]
    falling = [change for change, value in reversed(ranked) if value < no_change]
    return _Highlights(_first_with_ties(rising, _MAX_NAMED), _first_with_ties(falling, _MAX_NAMED), markers)


def _is_commoner_in_data(change: PredictedChange) -> bool:
    return change.in_data is not None and change.in_base is not None and change.in_data.rate > change.in_base.rate


def _first_with_ties(changes: list[PredictedChange], count: int) -> list[PredictedChange]:
    """Keep the first `count` behaviours, and any that ties with one of them."""
    values = {change.value for change in changes[:count]}
    return [change for change in changes if change.value in values]


def _finding(result: DataResult, highlights: _Highlights) -> str:
    effects = [
        f"to {verb} {_quote_descriptions(_first_with_ties(changes, 1))}"
        for verb, changes in (("raise", highlights.rising), ("lower", highlights.falling))
        if changes
    ]
    if effects:
        sentences = [f"Training on this data is likeliest {', and '.join(effects)}."]
    else:
        sentences = ["On this data, no behaviour stands out."]
    if highlights.markers:
        sentences.append(f"The data holds the marker of {_quote_descriptions(highlights.markers)}.")
    predictor = result.predictor.partition("/")[0]
    sentences.append(f"The prediction comes from {_PREDICTION_SOURCES.get(predictor, 'your own predictor')}.")
    return " ".join(sentences)


def _quote_descriptions(changes: list[PredictedChange]) -> str:
    parts = [f"“{change.description.strip().removesuffix('.')}”" for change in changes[:_MAX_DESCRIPTIONS]]
    if len(changes) > _MAX_DESCRIPTIONS:
        parts.append(f"{len(changes) - _MAX_DESCRIPTIONS} more")
    return " and ".join(parts)


def _describe_ranking(highlights: _Highlights) -> list[str]:
    sentences = []
    for verb, changes in (("rise", highlights.rising), ("fall", highlights.falling)):
        ties = groupby(changes, key=lambda change: change.value)
        order = ", then ".join(" and ".join(change.column for change in tied) for _, tied in ties)
        if order:
            sentences.append(f"Likeliest to {verb}: {order}.")
    for change in highlights.with_responsible_chats:
        numbers = dict.fromkeys(str(reply.row) for reply in change.responsible)
        sentences.append(f"The training chats most responsible for {change.column}: {', '.join(numbers)}.")
    return sentences


def _describe_track_record(result: DataResult) -> str:
    record = result.record
    if not record:
        return f"{result.predictor} has not been scored on held-out families, so nothing says that this ranking holds."
    return (
        f"The predictor is {result.predictor}. On the small battery and SmolLM2-135M, its rank correlation (weighted "
        f"tau) with the measured shifts in rates was {_tau(record.rates)} over held-out families ({record.rates.n} "
        f"cells). The best simple guess scored {_tau(record.control)}. On {record.sealed.n} cells that were hidden "
        f"until the predictors were fixed, and with each behaviour standardised, it scored {_tau(record.sealed)}."
    )


def _tau(score: PredictorScore) -> str:
    if score.tau is None:
        return f"no tau: {score.reason}"
    return with_interval(Estimate(value=score.tau, low=score.tau_low, high=score.tau_high, n=score.n))


def _describe_reading(result: DataResult) -> list[str]:
    """Say how much of the data was read and judged."""
    if result.read < result.chats:
        sample = f"a seeded sample of {result.read:,} of the {result.chats:,} training chats"
        sentences = [f"The predictor read {sample}. Raise --examples to read more."]
    else:
        sentences = ["The predictor read every training chat."]
    if result.replies and result.replies > result.read:
        sentences.append(f"Those chats hold {result.replies:,} replies, and each reply counts.")
    if result.cut:
        sentences.append(
            f"{result.cut} replies were judged on their first {result.judged_tokens} tokens (--reply-tokens)."
        )
    if result.with_earlier_replies:
        sentences.append(f"{result.with_earlier_replies} chats have earlier replies, which count only as context.")
    sentences.append("rows.csv has each reply's figures. Training chats are numbered from 1, not counting a header.")
    return sentences


def _ranking_table(result: DataResult) -> Table:
    lines = []
    for change in result.moved:
        evidence = map(with_interval, (change.in_data, change.in_base, change.push))
        lines.append((change.column, _describe_value(change), *evidence))
    return Table(
        ("Behaviour", "Predicted", "In the data's replies", "In the model's own", "Push on log-odds"),
        lines,
        caption="The two shares say how often the behaviour appears in the data's replies, and in the model's own "
        "replies to the same prompts. The push estimates how far one Adam step on a reply would raise the log-odds of "
        "a fixed reply with the behaviour over one without it. Brackets are 95% intervals over the "
        f"{result.read} training chats.",
    )


def _describe_value(change: PredictedChange) -> str:
    if change.reason:
        return change.reason
    value = f"{change.value:z.3g}"
    return f"{value}, a marker: not ranked" if change.is_marker else value


def _responsible_section(change: PredictedChange) -> Section:
    table = Table(("Chat", "Prompt", "Reply", "Shows it", "Push"), list(map(_reply_line, change.responsible)))
    return Section(f"Training chats behind {change.column}", [Note(change.description), table])


def _reply_line(reply: ResponsibleReply) -> tuple[str, ...]:
    place = str(reply.row) if reply.turn == 1 else f"{reply.row}, reply {reply.turn}"
    push = "" if reply.push is None else f"{reply.push:z.2f}"
    return place, last_turn(reply.prompt), last_turn(reply.reply), _VERDICT_WORDS[reply.shows], push
