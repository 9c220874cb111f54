"""The kind of run that this package writes."""

from lab.probes.records import ProbeResult
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_probes(result: ProbeResult, folder: RunFolder) -> ProbeResult:
    from lab.probes.probe import load_probes  # It imports torch.

    result.probes = load_probes(folder.path)
    return result


PROBE = Study("probe", None, ProbeResult, report="lab.reports.legacy:Legacy", complete=_with_probes)
