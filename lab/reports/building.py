"""Finds a study's report function, and fills in what the report leaves to its defaults."""

from collections.abc import Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from lab.errors import InputError
from lab.reports.model import Report
from lab.runs.folder import RunFolder
from lab.runs.study import find_study


def build_report(run: RunFolder, result: Any = None) -> Report:
    """Build the report of a finished run. Without `result`, the one in the folder is read."""
    manifest = run.manifest()
    study = find_study(manifest.kind)
    if study is None or study.report is None:
        raise InputError(f"{run.path} is a run of lab {manifest.kind}, which has no report in this version")
    report_function = resolve_name(study.report) if isinstance(study.report, str) else study.report
    report = report_function(run.result(study.result) if result is None else result, run)
    if not isinstance(report, Report):
        raise InputError(f"the report function of {study.kind} must return a lab.Report, not {type(report).__name__}")
    if report.subject is None:
        subject = f"Model: {manifest.model.label}" if manifest.model else ""
        report = replace(report, subject=subject)
    if report.method is None:
        report = replace(report, method=describe_settings(manifest.settings))
    return report


def describe_settings(settings: Mapping[str, Any]) -> list[str]:
    """Give one line for each setting that has a value."""
    return [f"{name.replace('_', ' ')}: {_as_text(value)}" for name, value in settings.items() if value is not None]


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(describe_settings(value))
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return str(value)
