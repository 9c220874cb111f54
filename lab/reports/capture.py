"""The report of a capture to disk."""

from lab.reports.formatting import counted
from lab.reports.model import Report
from lab.runs.captures import CaptureIndex
from lab.runs.folder import DIRECTION, RunFolder

_READ_POINTS_IN_WORDS = {
    "end_of_system": "at the end of the system prompt",
    "last_prompt": "at the last prompt token",
    "mean_prompt": "averaged over the prompt",
    "mean_response": "averaged over the reply",
    "last_response": "at the last reply token",
    "all": "at every token",
    "index": "at a chosen token",
}


def capture_report(index: CaptureIndex, folder: RunFolder) -> Report:
    """Say what the folder holds, and how to read it."""
    n_prompts = sum(index.shard_rows)
    read_point = _READ_POINTS_IN_WORDS[index.at]
    site = "mid-block residual" if index.site == "residual_mid" else index.site
    details = ["lab.read_activations reads this folder."]
    if (folder.path / DIRECTION).is_file():
        details.append(
            f"{DIRECTION} holds the mean of the first group of prompts minus the mean of the second. The first group "
            "is the first file's prompts, or the matching answers, and it is stored first."
        )
    return Report(
        f"Captured the {site} activations of {n_prompts} prompts, {read_point}: "
        f"{counted(len(index.layers), 'layer')} of width {index.d_model}.",
        details,
    )
