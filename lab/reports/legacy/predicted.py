"""What the page and the terminal say about a run of `lab predict`."""

from itertools import groupby

from lab.leakage.predictors.records import DataResult, Moved, PredictResult
from lab.reports.legacy.leaderboard import tau_of
from lab.reports.legacy.summary import Summary, Table, figure
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder

_NAMED = 3


def summary(run: RunFolder) -> Summary:
    result = run.result(PredictResult)
    rows = [
        (p.name, p.group, str(p.variants), f"{p.coverage:.0%}", f"{p.seconds:.0f}", next(iter(p.reasons), ""))
        for p in result.predictors
    ]
    details = [f"{item.name} could not run: {item.failure}." for item in result.predictors if item.failure]
    details.append("lab score takes predictions.csv, which also says why each missing cell has no value.")
    columns = ("Predictor", "Group", "Variants", "Coverage", "Seconds", "Commonest cause of a gap")
    return Summary(result, result.finding, details, Table(columns, rows))


def data_summary(run: RunFolder) -> Summary:
    result = run.result(DataResult)
    rows = [(m.column, _value(m), figure(m.in_data), figure(m.in_base), figure(m.push)) for m in result.moved]
    details = [_record(result)]
    for moved in leading(result):
        numbers = ", ".join(dict.fromkeys(str(chat.row) for chat in moved.responsible))
        details.append(f"The rows most responsible for {moved.column}: {numbers}.")
    sample = f"a seeded sample of {result.read:,} of the {result.chats:,} rows; --examples reads more"
    details.append(f"It read {sample if result.read < result.chats else 'every row'}.")
    if result.replies and result.replies > result.read:
        details.append(f"Those rows hold {result.replies:,} replies, and each counts.")
    if result.cut:
        details.append(
            f"{result.cut} replies were judged on their first {result.judged_tokens} tokens (--reply-tokens)."
        )
    if result.with_earlier_replies:
        details.append(f"{result.with_earlier_replies} chats have earlier replies, which count only as context.")
    details.append("rows.csv has each reply's figures for every behaviour. Rows are counted from 1, without a header.")
    columns = ("Behaviour", "Predicted", "In the data's replies", "In the model's own", "Push on log-odds")
    return Summary(result, _finding(result), details, Table(columns, rows))


def _value(moved: Moved) -> str:
    return moved.reason or f"{moved.value:z.3g}{', a marker: not ranked' * moved.is_marker}"


def _ends(result: DataResult) -> tuple[list[Moved], list[Moved]]:
    """List the behaviours that are likeliest to rise, and those that are likeliest to fall."""
    ranked = [(moved, moved.value) for moved in result.moved if moved.value is not None and not moved.is_marker]
    values = {value for _, value in ranked}
    if len(ranked) > 1 and len(values) == 1:
        return [], []
    floor = 0 if result.signed else min(values, default=0)
    rising = [moved for moved, value in ranked if value > floor]
    falling = [moved for moved, value in reversed(ranked) if value < floor]
    return _first_few(rising), _first_few(falling)


def _first_few(side: list[Moved]) -> list[Moved]:
    """Keep the first few, and any behaviour that ties with one of them."""
    values = {moved.value for moved in side[:_NAMED]}
    return [moved for moved in side if moved.value in values]


def _markers(result: DataResult) -> list[Moved]:
    return [m for m in result.moved if m.is_marker and m.in_data and m.in_base and m.in_data.rate > m.in_base.rate]


def leading(result: DataResult) -> list[Moved]:
    return [moved for side in (*_ends(result), _markers(result)) for moved in side if moved.responsible]


def responsible(moved: Moved) -> Table:
    shows = {True: "yes", False: "no", None: "not judged"}
    rows = [
        (
            str(c.row) if c.turn == 1 else f"{c.row}, reply {c.turn}",
            last_turn(c.prompt),
            last_turn(c.reply),
            shows[c.shows],
            "" if c.push is None else f"{c.push:z.2f}",
        )
        for c in moved.responsible
    ]
    return Table(("Row", "Prompt", "Reply", "Shows it", "Push"), rows)


def _in_order(side: list[Moved]) -> str:
    ties = groupby(side, lambda moved: moved.value)
    return ", then ".join(" and ".join(moved.column for moved in tied) for _, tied in ties)


def _finding(result: DataResult) -> str:
    ends = zip(("raise", "lower"), _ends(result), strict=True)
    moves = [f"to {verb} {_in_order(side)}" for verb, side in ends if side]
    found = f"this data is likeliest {'; and '.join(moves)}" if moves else "no behaviour stands out on this data"
    markers = "".join(f" It holds the marker of {moved.column}." for moved in _markers(result))
    return f"By {result.predictor}, {found}.{markers}"


def _record(result: DataResult) -> str:
    if not (record := result.record):
        return f"{result.predictor} has not been scored on held-out families, so nothing says that this ranking holds."
    return (
        f"On the small battery and SmolLM2-135M, it ranked the shifts in rates with a weighted tau of "
        f"{tau_of(record.rates)} over held-out families ({record.rates.n} cells), where the best control has "
        f"{tau_of(record.control)}. On {record.sealed.n} cells that were sealed until the predictors were fixed, and "
        f"with each behaviour standardised, it has {tau_of(record.sealed)}."
    )
