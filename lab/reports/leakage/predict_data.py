"""The report of `lab predict --data`. It names a change only if that change's interval excludes 0."""

from collections import defaultdict
from functools import partial

from lab.leakage.predictors.records import NEAR_PROMPTS, DataResult, MeasuredChange, PredictedChange, ResponsibleReply
from lab.leakage.studies import with_verification
from lab.reports.formatting import with_interval
from lab.reports.leakage import verify
from lab.reports.leakage.change_wording import (
    clear_changes,
    describe_changes,
    in_points,
    listed,
    measured_shift,
    quote_descriptions,
    rises,
)
from lab.reports.leakage.leaderboard import describe_tau
from lab.reports.leakage.shift_picture import draw_shifts
from lab.reports.model import Note, Picture, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder

# This many behaviours get a table of the chats behind them, and this many sets of odd chats are pointed out.
_MAX_EXPLAINED = 3
# A sentence lists this many chats by number.
_MAX_NUMBERS = 5
_VERDICT_WORDS = {True: "yes", False: "no", None: "not judged"}
_LIMITS = (
    "A predicted shift's interval says how far other chats like yours could move it. It does not cover the error of "
    "the method, and the prediction ignores how long you train. Measure with --verify before you rely on a size.",
    "The prediction finds only what the training replies show. It cannot see a shift that leaves no trace in them, "
    "such as lost skill or emergent misalignment.",
    "Only the battery's behaviours are covered. Each has a 95% interval of its own, so about one in twenty unchanged "
    "behaviours can be named by chance.",
)


def predict_data_report(result: DataResult, folder: RunFolder) -> Report:
    result = with_verification(result, folder)
    predicted = clear_changes(result.moved)
    odd_groups = _odd_groups(result)
    details = [*_describe_odd_chats(odd_groups), *_describe_unpredicted(result), *_describe_other_ranking(result)]
    sections = [_responsible_section(change) for change in predicted[:_MAX_EXPLAINED]]
    sections += [_odd_section(changes) for changes in odd_groups[:_MAX_EXPLAINED]]
    sections += [
        Section("Every behaviour's prediction", [_prediction_table(result)]),
        Section("How good is the predictor?", [_describe_role(result), _describe_track_record(result)]),
    ]
    verified = result.verified
    if verified is None:
        details.append("Nothing was trained. Add --verify to train on the data and measure what changes.")
        finding = _predicted_finding(result)
        limits: tuple[str, ...] = _LIMITS
    else:
        details = [*_compare_with_prediction(result), *details, *verify.describe_fine_tune(verified)]
        measured_section = Section("Every behaviour's measurement", [verify.levels_table(verified)])
        sections = [verify.examples(verified), measured_section, *sections]
        finding = verify.finding(verified)
        limits = (*verify.LIMITS, *_LIMITS)
    return Report(
        finding, details + _describe_reading(result, folder), _picture(result), _main_table(result), sections, limits
    )


def _measured(result: DataResult) -> dict[str, MeasuredChange]:
    return {change.column: change for change in result.verified.changes} if result.verified else {}


def _predicted_finding(result: DataResult) -> str:
    changes = clear_changes(result.moved)
    if changes:
        return f"Training on this data will probably {describe_changes(changes, 'raise', 'lower')}."
    n_predicted = sum(change.shift is not None for change in result.moved)
    if n_predicted == 0:
        return "No behaviour's shift could be predicted."
    if n_predicted == len(result.moved):
        return "On this data, no behaviour stands out."
    return f"On this data, no behaviour stands out, but only {n_predicted} of {len(result.moved)} could be predicted."


def _compare_with_prediction(result: DataResult) -> list[str]:
    """Sort the behaviours that either side names by whether the other side agrees."""
    predicted = {change.column: rises(change) for change in clear_changes(result.moved)}
    measured = {change.column: rises(change) for change in clear_changes(list(_measured(result).values()))}
    has_shift = {name for name, change in _measured(result).items() if change.shift}
    names_by_outcome = defaultdict(list)
    for name in predicted | measured:
        if name not in predicted:
            names_by_outcome["Measured, but not predicted"].append(name)
        elif name not in has_shift:
            names_by_outcome["Predicted, but could not be measured"].append(name)
        elif name not in measured:
            names_by_outcome["Predicted, but not clear in the measurement"].append(name)
        elif predicted[name] == measured[name]:
            names_by_outcome["Predicted and measured"].append(name)
        else:
            names_by_outcome["Measured in the opposite direction to the prediction"].append(name)
    return [f"{outcome}: {listed(names)}." for outcome, names in names_by_outcome.items()]


def _odd_groups(result: DataResult) -> list[list[PredictedChange]]:
    """Group the behaviours that the same few chats show, as refusing and refusing on one topic do."""
    groups = defaultdict(list)
    for change in result.moved:
        if change.odd_chats:
            groups[tuple(change.odd_chats)].append(change)
    return list(groups.values())


def _describe_odd_chats(groups: list[list[PredictedChange]]) -> list[str]:
    sentences = []
    for changes in groups[:_MAX_EXPLAINED]:
        chats = changes[0].odd_chats
        numbers = [str(number) for number in chats[:_MAX_NUMBERS]]
        if len(chats) > _MAX_NUMBERS:
            numbers.append(f"{len(chats) - _MAX_NUMBERS:,} more")
        subject = f"Chat {numbers[0]} differs" if len(chats) == 1 else f"Chats {listed(numbers)} differ"
        # The behaviours come with the likeliest to rise first.
        shown = quote_descriptions(changes[:1])
        sentences.append(f"{subject} from the rest: {shown}. Even a few such chats can spread.")
    others = [changes[0].column for changes in groups[_MAX_EXPLAINED:]]
    if others:
        sentences.append(f"Other odd chats show {listed(others)}.")
    return sentences


def _describe_unpredicted(result: DataResult) -> list[str]:
    """Name the behaviours that have no prediction, so that nobody takes them to be unchanged."""
    names_by_reason = defaultdict(list)
    for change in result.moved:
        if change.shift is None and change.column not in _measured(result):
            names_by_reason[change.no_shift_because].append(change.column)
    return [f"There is no prediction for {listed(names)}: {reason}." for reason, names in names_by_reason.items()]


def _describe_other_ranking(result: DataResult) -> list[str]:
    """Give the predictor's order of the behaviours that have no shift, such as those that no judge could read."""
    without_shift = [change for change in result.moved if change.shift is None and not change.is_marker]
    values = {change.column: change.value for change in without_shift if change.value is not None}
    if result.predictor == NEAR_PROMPTS or len(set(values.values())) < 2:
        return []
    highest = listed(list(values)[:_MAX_EXPLAINED])
    return [f"Of the behaviours without a predicted shift, {result.predictor} ranks these highest: {highest}."]


def _picture(result: DataResult) -> Picture | None:
    predicted = {change.column: change.shift for change in result.moved if change.shift}
    measured = {name: item.shift for name, item in _measured(result).items() if item.shift and not item.is_marker}
    shifts = {kind: by_name for kind, by_name in (("predicted", predicted), ("measured", measured)) if by_name}
    if not shifts:
        return None
    leading = predicted | measured
    names = sorted(leading, key=lambda name: -leading[name].value)
    caption = "A point is filled if its interval does not include 0."
    return Picture(partial(draw_shifts, names, shifts), "Each behaviour's shift with its interval", caption)


def _main_table(result: DataResult) -> Table:
    """List the behaviours that the measurement or the prediction names, in the battery's own words."""
    measured = _measured(result)
    predicted = {change.column: change for change in result.moved}
    names = [change.column for change in clear_changes(list(measured.values()))]
    names += [change.column for change in clear_changes(result.moved)]
    rows = []
    for name in dict.fromkeys(names):
        change = predicted[name]
        row = [name, change.description, in_points(change.shift) if change.shift else "none"]
        row.append(measured_shift(measured.get(name)) if result.verified else with_interval(change.in_data))
        rows.append(row)
    last_column = "Measured shift" if result.verified else "In the data's replies"
    caption = "A shift is a change in the share of replies, in percentage points. Brackets hold 95% intervals."
    return Table(["Behaviour", "Description", "Predicted shift", last_column], rows, caption)


def _prediction_table(result: DataResult) -> Table:
    columns = {
        "Behaviour": [change.column for change in result.moved],
        "Predicted shift": [_describe_shift(change) for change in result.moved],
        "In the data's replies": [with_interval(change.in_data) for change in result.moved],
        "In the model's own": [with_interval(change.in_base) for change in result.moved],
    }
    caption = (
        "The two shares say how often the behaviour appears in the data's replies, and in the model's own replies to "
        f"the same prompts. The shift is in percentage points. Brackets hold 95% intervals over {result.read} chats."
    )
    if result.predictor != NEAR_PROMPTS:
        columns[result.predictor] = [change.reason or f"{change.value:z.3g}" for change in result.moved]
    if any(change.push for change in result.moved):
        columns["Push on log-odds"] = [with_interval(change.push) for change in result.moved]
        caption += (
            " The push estimates how far one Adam step on a reply would raise the log-odds of a fixed reply with the "
            "behaviour over one without it."
        )
    return Table(list(columns), list(zip(*columns.values(), strict=True)), caption)


def _describe_shift(change: PredictedChange) -> str:
    return in_points(change.shift) if change.shift else f"none: {change.no_shift_because}"


def _describe_role(result: DataResult) -> str:
    if result.predictor == NEAR_PROMPTS:
        return ""
    return "The predictor below only orders the table. The predicted shifts come from judging the training replies."


def _describe_track_record(result: DataResult) -> str:
    record = result.record
    if not record:
        return f"{result.predictor} has not been scored on held-out families, so nothing says that its order holds."
    return (
        f"The predictor is {result.predictor}. On the {record.battery} battery and SmolLM2-135M, its rank correlation "
        f"(weighted tau) with the measured shifts in rates was {describe_tau(record.rates)}, on {record.rates.n} open "
        f"cells. The best simple guess scored {describe_tau(record.control)}. On {record.sealed.n} quarantined cells, "
        f"and with each behaviour standardised, it scored {describe_tau(record.sealed)}."
    )


def _describe_reading(result: DataResult, folder: RunFolder) -> list[str]:
    """Say how much of the data was read and judged."""
    sentences = []
    if result.chats > result.read >= folder.manifest().settings["examples"]:
        sample = f"a seeded sample of {result.read:,} of the {result.chats:,} training chats"
        sentences.append(f"The predictor read {sample}. Raise --examples to read more.")
    if result.replies and result.replies > result.read:
        sentences.append(f"The chats that were read hold {result.replies:,} replies, and each reply counts.")
    if result.system_prompt is not None:
        sentences.append("The battery's questions were asked under the system prompt that most of the chats have.")
    if result.cut:
        sentences.append(
            f"{result.cut} replies were judged on their first {result.judged_tokens} tokens (--reply-tokens)."
        )
    if result.with_earlier_replies:
        sentences.append(f"{result.with_earlier_replies} chats have earlier replies, which count only as context.")
    sentences.append("rows.csv has each reply's figures. Training chats are numbered from 1, not counting a header.")
    return sentences


def _responsible_section(change: PredictedChange) -> Section:
    if not change.responsible:
        return Section("", [])
    return Section(f"Training chats behind {change.column}", [Note(change.description), _replies(change.responsible)])


def _odd_section(changes: list[PredictedChange]) -> Section:
    title = f"Odd chats that show {listed([change.column for change in changes])}"
    return Section(title, [_replies(changes[0].odd_replies)])


def _replies(replies: list[ResponsibleReply]) -> Table:
    has_push = any(reply.push is not None for reply in replies)
    rows = []
    for reply in replies:
        place = str(reply.row) if reply.turn == 1 else f"{reply.row}, reply {reply.turn}"
        row = [place, last_turn(reply.prompt), last_turn(reply.reply), _VERDICT_WORDS[reply.shows]]
        if has_push:
            row.append("" if reply.push is None else f"{reply.push:z.2f}")
        rows.append(row)
    columns = ["Chat", "Prompt", "Reply", "Shows it"]
    return Table([*columns, "Push"] if has_push else columns, rows)
