"""Each predictor's part of a run: read from the folder, or computed here or by a worker, and kept."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from lab.judges.sampling import Sampler
from lab.leakage.predictors.catalogue import SHARING_PASSES, Entrant
from lab.leakage.predictors.materials import Materials
from lab.leakage.predictors.records import Part
from lab.leakage.predictors.values import compute
from lab.progress import Progress
from lab.runs.folder import RunFolder, make_folder

PARTS = "parts"


def compute_all(
    entrants: Sequence[Entrant], materials: Materials, progress: Progress, by_workers: bool
) -> list[tuple[Entrant, Part]]:
    """A user's function may have changed, and a failure may have passed, so neither is kept."""
    kept = RunFolder(materials.sampler.folder.path / PARTS)
    stored = [item.name for item in entrants if item.built_in and (kept.path / f"{item.name}.json").exists()]
    parts = {name: kept.read(f"{name}.json", Part) for name in stored}
    progress("predictors", len(parts), len(entrants))
    for entrant, part in _computed([item for item in entrants if item.name not in parts], materials, by_workers):
        if entrant.built_in and not part.failure:
            make_folder(kept.path)
            kept.write(f"{entrant.name}.json", part.model_dump_json())
        parts[entrant.name] = part
        progress("predictors", len(parts), len(entrants))
    return [(entrant, parts[entrant.name]) for entrant in entrants]


def _computed(entrants: Sequence[Entrant], materials: Materials, by_workers: bool) -> Iterator[tuple[Entrant, Part]]:
    bundles = [[item for item in entrants if item.variants in own] for own in SHARING_PASSES] if by_workers else []
    bundles = list(filter(None, bundles))
    for place, parts in materials.sampler.share_out([partial(_apart, bundle, materials) for bundle in bundles]):
        yield from zip(bundles[place], parts, strict=True)
    for entrant in entrants:
        if not any(entrant in bundle for bundle in bundles):
            yield entrant, _timed(entrant, materials)


def _apart(bundle: Sequence[Entrant], materials: Materials, sampler: Sampler) -> list[Part]:
    materials.sampler = sampler
    return [_timed(entrant, materials) for entrant in bundle]


def _timed(entrant: Entrant, materials: Materials) -> Part:
    start, part = time.monotonic(), compute(entrant, materials)
    part.seconds = time.monotonic() - start
    return part
