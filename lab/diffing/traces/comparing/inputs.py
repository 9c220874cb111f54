"""Finds and reads the two traces of a diff. What the reader should know about that is added to `notes`."""

from collections.abc import Mapping
from pathlib import Path

from lab.diffing.traces.config import Config, DiffSettings
from lab.diffing.traces.loaded_trace import Trace
from lab.diffing.traces.scorers import DEFAULT_SCORER, LENGTH, TextScorer
from lab.errors import InputError


def find_files(
    config: Config[DiffSettings],
    baseline: str | Path | None,
    candidate: str | Path | None,
    out: str | Path | None,
    notes: list[str],
) -> dict[str, Path]:
    """Give the diff's input files by their keys in the config, such as `baseline_trace`.

    A trace that the caller names replaces both the trace and the report that the config names for that side.
    """
    overrides = {"baseline": baseline, "candidate": candidate}
    files = {}
    misplaced_file_notes: list[str] = []
    for side, override in overrides.items():
        key = f"{side}_trace"
        configured = getattr(config.settings, key)
        if override:
            files[key] = Path(override).expanduser()
        elif configured:
            files[key] = _locate(config.resolve_path(configured), out, misplaced_file_notes)
        else:
            raise InputError(f"there is no {key}: give two traces, or a config that names them")
    for side, override in overrides.items():
        key = f"{side}_report"
        configured = getattr(config.settings, key)
        if configured and not override:
            files[key] = _locate(config.resolve_path(configured), out, misplaced_file_notes)
    notes += misplaced_file_notes

    # `_locate` searches by file name, so `a/trace.jsonl` and `b/trace.jsonl` could both lead to one file. A diff of a
    # trace with itself would pass any gate.
    baseline_file = files["baseline_trace"]
    candidate_file = files["candidate_trace"]
    both_exist = baseline_file.exists() and candidate_file.exists()
    if misplaced_file_notes and both_exist and baseline_file.samefile(candidate_file):
        raise InputError(f"a trace is not where the config says, and {candidate_file} cannot stand for both sides")
    return files


def read_traces(files: Mapping[str, Path], settings: DiffSettings, notes: list[str]) -> list[Trace]:
    """Read the baseline and the candidate, and score their text if the config asks for that or they have no scores."""
    paths = [files["baseline_trace"], files["candidate_trace"]]
    if settings.scorers:
        return _read_and_score(paths, settings, settings.scorers, notes)

    traces = [Trace(path) for path in paths]
    if all(trace.has_text and not trace.has_stored_scores for trace in traces):
        return _read_and_score(paths, settings, [DEFAULT_SCORER], notes)
    if settings.refusal_phrases:
        return _read_and_score(paths, settings, ["refusal_v1"], notes)
    if settings.patterns:
        return _read_and_score(paths, settings, [], notes)
    return traces


def _locate(configured: Path, out: str | Path | None, notes: list[str]) -> Path:
    """Look for a file where the config says, then in `out` and above it, where `lab trace --out` may have put it."""
    copies = []
    if out is not None:
        folder = Path(out).expanduser()
        copies = [file for file in (folder / configured.name, folder.parent / configured.name) if file.is_file()]

    if configured.exists():
        if copies and not copies[0].samefile(configured):
            notes.append(f"{configured} was read, as the config says, and not {copies[0]}.")
        return configured
    if copies:
        notes.append(f"{configured.name} is not where the config says, and was read from {copies[0].parent}.")
        return copies[0]
    elsewhere = "" if out is None else f", here or in {out}"
    raise InputError(f"{configured}: no such file{elsewhere}")


def _read_and_score(paths: list[Path], settings: DiffSettings, names: list[str], notes: list[str]) -> list[Trace]:
    """Read the traces, and score their text with the scorers in `names` and the config's patterns."""
    scorer = TextScorer(settings, names)
    traces = [Trace(path, scorer) for path in paths]
    notes.append(f"Both traces were scored here from their text, with {', '.join([*names, *settings.patterns])}.")
    for trace in traces:
        if not trace.has_text:
            raise InputError(f"{trace.file} has no output_text, so it cannot be scored again")
        if trace.n_without_text or trace.n_overruled:
            notes.append(
                f"In {trace.file.name} that changed {trace.n_overruled} stored values, and {trace.n_without_text} rows "
                "have no text to score."
            )
        is_wholly_rescored = trace.metrics.keys() <= {LENGTH, *scorer.measures} and trace.n_without_text == 0
        if is_wholly_rescored:
            trace.conditions |= {"scorer_origin": [scorer.origin], "scorers": names}
    return traces
