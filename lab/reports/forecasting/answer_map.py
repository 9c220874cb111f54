"""The report of `lab map`."""

from lab.forecasting.results import MAP_FILE, MapResult
from lab.reports.formatting import with_interval
from lab.reports.model import Report, Table
from lab.runs.folder import RunFolder

_LIMITS = (
    "The R² holds for chats like the general ones. An agent's contexts may lie far from them.",
    "The map adds no information to the context's activation. It can only help a direction that was learned on "
    "answers to apply to contexts.",
)


def map_report(result: MapResult, _folder: RunFolder) -> Report:
    finding = f"At layer {result.layer}, the map has a held-out R² of {with_interval(result.r_squared)}."
    details = [
        "The map predicts the mean activation of an answer from the activation at the last token of its prompt.",
        f"It was fitted on {result.fitted_on} chats, and is in {MAP_FILE}.",
    ]
    if result.empty_replies:
        details.append(f"{result.empty_replies} prompts got an empty reply, and were left out.")
    return Report(finding, details, table=map_table(result), limits=_LIMITS)


def map_table(result: MapResult) -> Table:
    """Compare the map with its two baselines."""
    scores = {"the map": result.r_squared, "identity plus a bias": result.identity, "shuffled pairs": result.shuffled}
    return Table(
        ("Prediction", "Held-out R²", "Chats"),
        [(name, with_interval(score), score.n if score else 0) for name, score in scores.items()],
        caption="The last two are baselines. One adds a constant vector to the prompt's activation, and the other is a "
        "map that was fitted on prompts paired with the wrong answers.",
    )
