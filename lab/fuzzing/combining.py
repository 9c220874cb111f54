"""`lab.combine`: averages several fuzzing runs so that every model counts alike."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from lab.errors import InputError
from lab.fuzzing.results import CELL_CHOICES, CombinedResult, CombinedRun, FuzzResult, RatesByChoice
from lab.fuzzing.settings import NOISE_KINDS
from lab.fuzzing.studies import COMBINE
from lab.runs.folder import RunFolder
from lab.runs.manifest import Manifest, content_hash
from lab.stats.intervals import Rate
from lab.stats.rates import MacroMean, macro_mean

# Two runs that differ only in these parts of their manifests are the same run.
_WITHOUT_EFFECT: Any = {
    "libraries": True,
    "settings": {"rows_a_call"},
    "model": {"name", "adapter", "path", "path_reason", "thinking", "max_reasoning_tokens"},
}

_Means = dict[str, dict[str, MacroMean]]
"""The mean rates by the kind of noise, or "none", and then by the rate's name."""


class _StoredRun(NamedTuple):
    rates: CombinedRun
    manifest: Manifest

    @property
    def run_hash(self) -> str:
        return content_hash(self.manifest.model_dump(mode="json", exclude=_WITHOUT_EFFECT))

    @property
    def model_fingerprint(self) -> str | None:
        return self.manifest.model.fingerprint if self.manifest.model else None


def combine(folders: Sequence[str | Path], out: str | Path | None = None) -> CombinedResult:
    """Average each hit rate over finished fuzzing runs, with equal weight for each model.

    Args:
        folders: The folders of two or more fuzzing runs. Runs of the same model are averaged first.
        out: The folder for the combined result.

    Returns:
        The mean of each rate, with its interval and its standard error across models, and each run's own rates.

    Example:
        lab.combine(["runs/first", "runs/second"]).activation.uniform
    """
    folders = [] if isinstance(folders, str | Path) else list(folders)
    if len(folders) < 2:
        raise InputError("combining takes a list of two run folders or more")
    runs = [_read_run(folder) for folder in folders]
    run_hashes: list[str] = []
    for run in runs:
        if run.run_hash in run_hashes:
            raise InputError(f"{run.rates.folder} is the same run as an earlier one in the list")
        run_hashes.append(run.run_hash)
    result = _combine_runs(runs)
    return COMBINE.run(lambda folder: result, out, inputs={"runs": sorted(run_hashes)}, reuse=False)


def _read_run(path: str | Path) -> _StoredRun:
    folder = RunFolder(path)
    manifest = folder.manifest("fuzz")
    result = folder.result(FuzzResult)
    labels = {
        "folder": str(path),
        "model": manifest.model.label if manifest.model else "unknown",
        "match": manifest.settings.get("match", ""),
    }
    return _StoredRun(CombinedRun.model_validate(result.model_dump() | labels), manifest)


def _combine_runs(runs: Sequence[_StoredRun]) -> CombinedResult:
    n_models = len({run.model_fingerprint for run in runs})
    means = _mean_rates(runs, of_one_model=n_models == 1)
    without_noise = dict(means["none"])
    greedy = without_noise.pop("greedy")
    return CombinedResult(
        activation=_rates_by_choice(means["activation"]),
        weight=_rates_by_choice(means["weight"]),
        greedy=greedy,
        temperature={name.removeprefix("temperature "): mean for name, mean in without_noise.items()},
        runs=[run.rates for run in runs],
        notes=_notes(runs, n_models, means),
    )


def _mean_rates(runs: Sequence[_StoredRun], of_one_model: bool) -> _Means:
    """Average each rate over the models that have it, or over the runs if all are of one model."""
    grouped_rates: dict[tuple[str, str], dict[str | None, list[Rate]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        # Runs of one model are not independent, so they form a group that counts once.
        group = run.run_hash if of_one_model else run.model_fingerprint
        for named in run.rates.rows():
            if named.rate:
                grouped_rates[named.noise, named.name][group].append(named.rate)

    means: _Means = defaultdict(dict)
    for (noise, name), groups in grouped_rates.items():
        if len(groups) >= 2:
            means[noise][name] = macro_mean([_mean_within_group(rates) for rates in groups.values()], of_one_model)
    return means


def _mean_within_group(rates: Sequence[Rate]) -> Rate:
    """Average the rates and the ends of their intervals. The runs may share prompts, so no interval narrows."""
    return Rate(
        rate=fmean(rate.rate for rate in rates),
        low=fmean(rate.low for rate in rates),
        high=fmean(rate.high for rate in rates),
        n=sum(rate.n for rate in rates),
    )


def _rates_by_choice(means: dict[str, MacroMean]) -> RatesByChoice[MacroMean]:
    fields: dict[str, Any] = {}
    for choice in CELL_CHOICES:
        fields[choice] = means.get(choice)
        if choice not in means:
            fields[f"{choice}_reason"] = "fewer than two models have it"
    return RatesByChoice[MacroMean](**fields)


def _notes(runs: Sequence[_StoredRun], n_models: int, means: _Means) -> list[str]:
    notes = []
    if n_models == 1:
        notes.append("All runs are of one model, so n counts runs and the intervals say nothing of other models.")
    elif n_models < len(runs):
        notes.append("Runs of the same model were averaged first, so n counts models.")

    differing = []
    for name, value in runs[0].manifest.settings.items():
        if any(run.manifest.settings.get(name) != value for run in runs):
            differing.append(name)
    if differing:
        notes.append(f"The runs differ in these settings: {', '.join(differing)}.")

    model_counts_by_kind = [{mean.n for mean in means[kind].values()} for kind in NOISE_KINDS]
    if any(len(model_counts) > 1 for model_counts in model_counts_by_kind):
        notes.append("Some runs lack a rate, so the rates of one kind of noise are means over different models.")
    return notes
