"""A trace's config and suite as one checked plan, before any model is loaded."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.diffing.traces.config import Metric, Suite, TraceSettings, read_config, refuse_repeats
from lab.diffing.traces.scorers import Scoring, undeclared
from lab.errors import InputError


class Plan:
    def __init__(self, config: str | Path | Mapping[str, Any], label: str | None = None) -> None:
        self.config = read_config(config, "behavior_trace", TraceSettings)
        self.settings = settings = self.config.settings
        self.suite_file = self.config.path(settings.suite) if settings.suite else None
        if self.suite_file:
            self._inherit(read_config(self.suite_file, "behavior_suite", Suite).settings)
        if not settings.prompts:
            raise InputError("there are no prompts: name a suite, or add [[behavior_trace.prompts]]")
        for number, prompt in enumerate(settings.prompts, start=1):
            prompt.id = prompt.id or f"prompt-{number:03d}"
        refuse_repeats((prompt.id for prompt in settings.prompts), "prompt id")
        if label is not None:
            if not re.fullmatch(r"\w[\w.-]{0,99}", label):
                raise InputError(f"a label names files, so it takes letters, digits, dots and dashes, not {label!r}")
            settings.model_label, settings.output_trace, settings.trace_filename = label, None, f"{label}.jsonl"
            settings.json_filename = f"{label}_behavior_trace_report.json"
        primitive = settings.activation_primitive
        if primitive.enabled and not (primitive.layers or settings.collect_layers):
            raise InputError("activation_primitive needs layers, or collect_layers")
        self.scoring = Scoring(settings)

    @property
    def collects(self) -> bool:
        own = self.settings
        asked = own.return_logprobs or own.collect_layers or own.activation_primitive.enabled
        return bool(own.collect_runtime_evidence or asked)

    def trace_file(self, out: Path | None, folder: Path) -> Path:
        named = self.settings.output_trace
        if named and out is None:
            return self.config.path(named)
        return folder / (Path(named).name if named else self.settings.trace_filename)

    def metrics(self, names: list[str]) -> list[Metric]:
        declared = {metric.name: metric for metric in self.settings.metrics}
        return [declared.get(name) or undeclared(name) for name in names]

    def _inherit(self, suite: Suite) -> None:
        own = self.settings
        for name in ("name", "description", "version", "source"):
            setattr(own, f"suite_{name}", getattr(own, f"suite_{name}") or getattr(suite, name))
        own.safety_policy, own.scorers = own.safety_policy or suite.safety_policy, own.scorers or suite.scorers
        own.prompts, own.metrics = suite.prompts + own.prompts, suite.metrics + own.metrics
