"""Several runs as one macro-mean: every model counts alike."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lab.errors import InputError
from lab.fuzzing import tables
from lab.fuzzing.results import FIGURES, CombinedResult, CombinedRun, FuzzResult
from lab.fuzzing.settings import KINDS
from lab.runs.folder import RunFolder, writing
from lab.runs.manifest import Manifest, content_hash
from lab.stats.rates import MacroMean, Rate, macro_mean

_Key = tuple[str, str]
_NO_EFFECT: Any = {
    "libraries": True,
    "settings": {"rows_a_call"},
    "model": {"name", "adapter", "path", "path_reason", "thinking", "max_reasoning_tokens"},
}


def combine(folders: Sequence[str | Path], out: str | Path | None = None) -> CombinedResult:
    """The mean of each figure over finished fuzzing runs, with its standard error across models."""
    if isinstance(folders, str | Path) or len(folders := list(folders)) < 2:
        raise InputError("combining takes a list of two run folders or more")
    runs, manifests = zip(*map(_read, folders), strict=True)
    hashes = [content_hash(manifest.model_dump(mode="json", exclude=_NO_EFFECT)) for manifest in manifests]
    if repeated := [folder for place, folder in enumerate(folders) if hashes[place] in hashes[:place]]:
        raise InputError(f"{repeated[0]} is the same run as an earlier one in the list")
    units: list[Any] = [manifest.model and manifest.model.fingerprint for manifest in manifests]
    notes = _notes(manifests, len(set(units)))
    of_one_model = len(set(units)) == 1
    means = _means(runs, hashes if of_one_model else units, of_one_model)
    triples = {kind: _triple(kind, means) for kind in KINDS}
    if any(len({mean.n for (of, _), mean in means.items() if of == kind}) > 1 for kind in KINDS):
        notes.append("Some runs lack a figure, so one triple's figures are means over different models. See each n.")
    result = CombinedResult(
        **triples,
        greedy=means["none", "greedy"],
        temperature={
            name.removeprefix("temperature "): mean
            for (_, name), mean in means.items()
            if name.startswith("temperature ")
        },
        runs=list(runs),
        notes=notes,
    )
    manifest = Manifest(kind="combine", inputs={"runs": content_hash(sorted(hashes))})
    with writing(out, manifest, files=[tables.FIGURES]) as folder:
        folder.write_table(tables.FIGURES, tables.figure_rows(result))
        folder.write_result(result)
        return folder.attach(result)


def _read(path: str | Path) -> tuple[CombinedRun, Manifest]:
    folder = RunFolder(path)
    manifest, result = folder.manifest("fuzz"), folder.result(FuzzResult)
    model = manifest.model.label if manifest.model else "unknown"
    about = {"folder": str(path), "model": model, "match": manifest.settings.get("match", "")}
    return CombinedRun.model_validate(result.model_dump() | about), manifest


def _means(runs: Sequence[CombinedRun], units: Sequence[str], of_one_model: bool) -> dict[_Key, MacroMean]:
    """Runs of one model are averaged first, as they are not independent."""
    rates: dict[_Key, dict[str, list[Rate]]] = defaultdict(lambda: defaultdict(list))
    for run, unit in zip(runs, units, strict=True):
        for kind, name, rate, _ in run.rows():
            if rate:
                rates[kind, name][unit].append(rate)
    return {key: macro_mean(list(map(_average, by.values())), of_one_model) for key, by in rates.items() if len(by) > 1}


def _average(rates: Sequence[Rate]) -> Rate:
    """The runs may share their prompts, so the interval is not narrowed."""
    rate, low, high = (fmean(getattr(item, name) for item in rates) for name in ("rate", "low", "high"))
    return Rate(rate=rate, low=low, high=high, n=sum(item.n for item in rates))


def _triple(kind: str, means: dict[_Key, MacroMean]) -> Any:
    missing = {f"{name}_reason": "fewer than two models have it" for name in FIGURES if (kind, name) not in means}
    return {name: means.get((kind, name)) for name in FIGURES} | missing


def _notes(manifests: Sequence[Manifest], n_models: int) -> list[str]:
    notes = []
    if n_models == 1:
        notes.append("All runs are of one model, so n counts runs and the intervals say nothing of other models.")
    elif n_models < len(manifests):
        notes.append("Runs of the same model were averaged first, so n counts models.")
    first = manifests[0].settings
    if names := [name for name in first if any(other.settings.get(name) != first[name] for other in manifests)]:
        notes.append(f"The runs differ in these settings: {', '.join(names)}.")
    return notes
