"""`run.json`: what was run, on what, and in which format it is stored."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from lab.files.reading import LeftOut

FORMAT_VERSION = 1
# In these kinds of run, these settings only say where a second model was, which may move. The inputs hash that model.
_LABELS_BY_KIND = {"shift": ("tuned",)}


class ModelRecord(BaseModel):
    """What a run stores to recognise its model, and to load it again."""

    name: str
    revision: str | None
    adapter: str | None
    fingerprint: str
    """Says which model this is, from a sample of its weights."""
    checksum: str | None = None
    """Covers all that decides the model's outputs. It is None for a model with the user's hooks, and in 0.1.0."""
    dtype: str
    device: str
    n_layers: int
    template_options: dict[str, Any]
    path: str
    path_reason: str
    backend: str = "lab"
    """The engine that generated the replies."""
    backend_options: dict[str, str] = {}
    """A hash of each option's value."""
    thinking: Literal["on", "off"] | None = None
    """None if the chat template neither opens a think block nor has a switch for one."""
    max_reasoning_tokens: int | None = None
    """None in runs of version 0.1.0, which took reasoning for part of the answer."""

    def matches(self, other: "ModelRecord") -> bool:
        """Say whether the two may be the same model. Only if both have a checksum is that certain."""
        if self.checksum and other.checksum and self.checksum != other.checksum:
            return False
        return self.fingerprint == other.fingerprint

    @property
    def label(self) -> str:
        return f"{self.name} with the adapter {self.adapter}" if self.adapter else self.name


def library_versions() -> dict[str, str]:
    versions = {}
    for library in ("whitebox-lab", "torch", "transformers", "peft", "numpy"):
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            versions[library] = "not installed"
    return versions


class Manifest(BaseModel):
    """The contents of `run.json`."""

    format_version: int = FORMAT_VERSION
    kind: str
    settings: dict[str, Any] = {}
    model: ModelRecord | None = None
    base: ModelRecord | None = None
    """The model that the other was tuned from, where it serves as a control."""
    inputs: Mapping[str, str | None] = {}
    """A hash of each input's content. None stands for an input that no hash can cover, such as a user's function."""
    left_out: list[LeftOut] = []
    """The records of the inputs that the run could not use."""
    libraries: dict[str, str] = Field(default_factory=library_versions)

    @property
    def is_verifiable(self) -> bool:
        """Whether a run with no differences from this one is sure to compute the same."""
        has_checksum = self.model is None or self.model.checksum is not None
        return has_checksum and None not in self.inputs.values()

    def differences(self, other: "Manifest") -> list[str]:
        """Say why `other` cannot continue this run. A model may move or be renamed, but not change."""
        if self.kind != other.kind:
            return [f"it is a run of lab {self.kind}"]
        messages = []
        stored_values = self.model_dump(mode="json")
        new_values = other.model_dump(mode="json")
        settings = _side_by_side(stored_values["settings"], new_values["settings"])
        labels = _LABELS_BY_KIND.get(self.kind, ())
        compared = [(name, was, now) for name, was, now in settings if name not in labels]
        if self.model and other.model:
            messages += _model_differences(self.model, other.model)
            fixed = ["dtype", "template_options", "backend"]
            if self.model.checksum is not None:
                fixed.append("max_reasoning_tokens")
            compared += [(name, stored_values["model"][name], new_values["model"][name]) for name in fixed]
        elif self.model or other.model:
            messages.append("the model is recorded for only one of the two")
        messages += [f"{name} was {was!r} and is now {now!r}" for name, was, now in compared if was != now]
        messages += [f"the {name} differ" for name in self._differing_inputs(other)]
        return messages

    def _differing_inputs(self, other: "Manifest") -> list[str]:
        # An unverifiable run is computed again in any case, so it need not have recorded every input.
        stored_default = "absent" if self.is_verifiable else None
        names = []
        for name in {**self.inputs, **other.inputs}:
            was = self.inputs.get(name, stored_default)
            now = other.inputs.get(name, "absent")
            if was is not None and was != now:
                names.append(name)
        return names


def _model_differences(stored: ModelRecord, new: ModelRecord) -> list[str]:
    messages = []
    if not stored.matches(new):
        messages.append("the model or its adapter differs")
    if stored.checksum is not None:
        if new.checksum is None:
            messages.append("the model now has hooks")
        options = _side_by_side(stored.backend_options, new.backend_options)
        messages += [f"the backend option {name} differs" for name, was, now in options if was != now]
    return messages


def _side_by_side(was: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each name with its old and its new value, and do the same inside nested dicts."""
    for name in was | now:
        if isinstance(was.get(name), dict) and isinstance(now.get(name), dict):
            yield from _side_by_side(was[name], now[name])
        else:
            yield name, was.get(name), now.get(name)


def content_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def tensors_hash(arrays: Iterable[Any]) -> str:
    return content_hash([hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])


def files_hash(files: Iterable[Path]) -> str:
    """Give the SHA-256 of the files' bytes, end to end."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
