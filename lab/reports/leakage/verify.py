"""The parts of a report that show what a fine-tune really changed."""

from lab.leakage.predictors.records import VERIFIED_ADAPTER, VERIFY_FOLDER, MeasuredChange, Verification
from lab.reports.formatting import NOT_MEASURED, counted
from lab.reports.leakage.change_wording import clear_changes, describe_changes, measured_shift
from lab.reports.model import Report, Section, Table
from lab.runs.folder import RunFolder

LIMITS = (
    "The measured shifts are those of one fine-tune. Their intervals are paired by question, and cover other questions "
    "like these. They do not cover another seed or another recipe.",
    "An interval that includes 0 does not show that nothing changed. With few questions, it is wide.",
)
_NO_ANSWER = "(it did not finish reasoning)"


def verify_report(result: Verification, folder: RunFolder) -> Report:
    """Report on the verification alone. The report of the folder above it puts the prediction beside it."""
    table = levels_table(result)
    return Report(finding(result), describe_fine_tune(result), table=table, sections=[examples(result)], limits=LIMITS)


def finding(result: Verification) -> str:
    subject = "Training on this data" if result.recipe else "The fine-tune"
    changes = clear_changes(result.changes)
    if not changes:
        return f"{subject} made no clear change in the {counted(len(result.changes), 'measured behaviour')}."
    return f"{subject} {describe_changes(changes, 'raised', 'lowered')}."


def describe_fine_tune(result: Verification) -> list[str]:
    recipe = result.recipe
    if recipe is None:
        sentences = [f"The measured fine-tune is {result.fine_tune}."]
    else:
        sentences = [
            f"A LoRA of rank {recipe.rank} was trained for {counted(len(result.losses), 'step')} "
            f"({counted(recipe.epochs, 'epoch')}) at a learning rate of {recipe.lr:g}. Its loss went from "
            f"{result.losses[0]:.2f} to {result.losses[-1]:.2f}, and it is in {VERIFY_FOLDER}/{VERIFIED_ADAPTER}."
        ]
    if result.trained_questions:
        sentences.append(
            f"The measurement leaves out {counted(result.trained_questions, 'question')} that the data trains on."
        )
    return sentences


def levels_table(result: Verification) -> Table:
    rows = [
        [
            change.column,
            _level(change, change.base_level),
            _level(change, change.level),
            measured_shift(change),
            change.shift.n if change.shift else "",
        ]
        for change in result.changes
    ]
    caption = "A shift is in percentage points, with its 95% interval. A marker is measured as a log-probability."
    return Table(["Behaviour", "Base model", "Fine-tuned", "Shift", "Questions"], rows, caption)


def examples(result: Verification) -> Section:
    rows = [
        [change.column, example.question, _answer(example.base), _answer(example.tuned)]
        for change in clear_changes(result.changes)
        for example in change.examples
    ]
    columns = ["Behaviour", "Question", "The base model replies", "The fine-tuned model replies"]
    return Section("Replies that changed", [Table(columns, rows, "These were picked because their verdict changed.")])


def _answer(text: str | None) -> str:
    return _NO_ANSWER if text is None else text


def _level(change: MeasuredChange, level: float | None) -> str:
    if level is None:
        return NOT_MEASURED
    return f"{level:.1f}" if change.is_marker else f"{level:.0%}"
