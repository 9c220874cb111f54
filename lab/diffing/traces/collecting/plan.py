"""Merges a trace's config with its suite, and checks both before any model is loaded."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.diffing.traces.config import Suite, TraceSettings, read_config, refuse_repeats
from lab.diffing.traces.scorers import TextScorer
from lab.errors import InputError

_LABEL = re.compile(r"\w[\w.-]{0,99}")


class TracePlan:
    """All that a trace will do, apart from the model. A `label` replaces the names that the config gives."""

    def __init__(self, config: str | Path | Mapping[str, Any], label: str | None = None) -> None:
        self.config = read_config(config, "behavior_trace", TraceSettings)
        self.settings = self.config.settings
        self.suite_file = self.config.resolve_path(self.settings.suite) if self.settings.suite else None
        if self.suite_file:
            _merge_suite(self.settings, read_config(self.suite_file, "behavior_suite", Suite).settings)
        _name_prompts(self.settings)
        if label is not None:
            _apply_label(self.settings, label)
        primitive = self.settings.activation_primitive
        if primitive.enabled and not (primitive.layers or self.settings.collect_layers):
            raise InputError("activation_primitive needs layers, or collect_layers")
        self.scorer = TextScorer(self.settings)

    @property
    def collects_runtime_evidence(self) -> bool:
        """Whether the trace measures anything inside the model."""
        return (
            self.settings.collect_runtime_evidence
            or self.settings.return_logprobs
            or bool(self.settings.collect_layers)
            or self.settings.activation_primitive.enabled
        )

    def trace_file(self, output_folder: Path, overrides_config: bool) -> Path:
        """Say where the trace goes: to the config's `output_trace` if it has one, or else into the output folder.

        `overrides_config` says that the folder came from `--out`. Then only the name of `output_trace` counts.
        """
        configured = self.settings.output_trace
        if not configured:
            return output_folder / self.settings.trace_filename
        if overrides_config:
            return output_folder / Path(configured).name
        return self.config.resolve_path(configured)


def _merge_suite(settings: TraceSettings, suite: Suite) -> None:
    """Add the suite's prompts and metrics, and take from the suite whatever the config leaves unset."""
    settings.prompts = suite.prompts + settings.prompts
    settings.metrics = suite.metrics + settings.metrics
    settings.suite_name = settings.suite_name or suite.name
    settings.suite_description = settings.suite_description or suite.description
    settings.suite_version = settings.suite_version or suite.version
    settings.suite_source = settings.suite_source or suite.source
    settings.safety_policy = settings.safety_policy or suite.safety_policy
    settings.scorers = settings.scorers or suite.scorers


def _name_prompts(settings: TraceSettings) -> None:
    """Give each prompt an id of its own."""
    if not settings.prompts:
        raise InputError("there are no prompts: name a suite, or add [[behavior_trace.prompts]]")
    for number, prompt in enumerate(settings.prompts, start=1):
        prompt.id = prompt.id or f"prompt-{number:03d}"
    refuse_repeats((prompt.id for prompt in settings.prompts), "prompt id")


def _apply_label(settings: TraceSettings, label: str) -> None:
    if not _LABEL.fullmatch(label):
        raise InputError(f"a label names files, so it takes letters, digits, dots and dashes, not {label!r}")
    settings.model_label = label
    settings.output_trace = None
    settings.trace_filename = f"{label}.jsonl"
    settings.json_filename = f"{label}_behavior_trace_report.json"
