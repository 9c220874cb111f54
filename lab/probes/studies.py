"""The kind of run that this package writes."""

from lab.probes.records import PROBES_FILE, ProbeResult, ProbeSettings
from lab.runs.folder import DIRECTION, RunFolder
from lab.runs.study import Study


def _with_probes(result: ProbeResult, folder: RunFolder) -> ProbeResult:
    from lab.probes.probe import load_probes  # It imports torch.

    result.probes = load_probes(folder.path)
    return result


PROBE = Study(
    "probe",
    ProbeSettings,
    ProbeResult,
    report="lab.reports.probes.suite:probe_report",
    files=[PROBES_FILE, DIRECTION],
    tables=["cells"],
    complete=_with_probes,
)
