"""The flags that say how a model is loaded and where it runs. A command takes each group as one parameter."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.errors import InputError
from lab.files.nested import parse_json
from lab.reports.console import say

if TYPE_CHECKING:
    from lab.hooks.model import Model

_MODEL = "Model"
_CLUSTER = "Cluster"
# These flags may stand alone. The next word is their value only if it matches.
_OPTIONAL_VALUES = {"--ray": re.compile(r"auto|local|\S+:\d+"), "--verify": re.compile(r"[^-].*")}
BackendOptions = Annotated[
    str | None,
    Option(metavar="JSON", help="""Arguments of vllm.LLM: '{"max_lora_rank": 128}'.""", rich_help_panel=_MODEL),
]


@dataclass(frozen=True)
class Placing:
    """The flags that hold for every model that a command loads."""

    dtype: options.Dtype = None
    device: options.Device = None
    template_options: Annotated[
        str | None,
        Option(metavar="JSON", help="""Chat template options: '{"enable_thinking": true}'.""", rich_help_panel=_MODEL),
    ] = None
    max_reasoning_tokens: Annotated[
        int | None,
        Option(help="How long a thinking model may reason before it answers: 2048 by default.", rich_help_panel=_MODEL),
    ] = None
    trust_remote_code: options.TrustRemoteCode = False

    def load(self, name: str, adapter: str | None, **changes: Any) -> "Model":
        model = lab.load(name, adapter, **self._arguments() | changes)
        say(f"{name}: {model.n_layers} layers, {model.path} path ({model.path_reason})", stderr=True)
        if model.chat.thinking == "on":
            say(f"It thinks for up to {model.max_reasoning_tokens} tokens before each answer.", stderr=True)
        elif model.chat.thinking == "off":
            say("Thinking is switched off.", stderr=True)
        return model

    def _arguments(self) -> dict[str, Any]:
        template = _json_object(self.template_options, "--template-options")
        placed: dict[str, Any] = {"dtype": self.dtype, "device": self.device, "template_options": template}
        if self.max_reasoning_tokens is not None:
            placed["max_reasoning_tokens"] = self.max_reasoning_tokens
        return placed | {"trust_remote_code": self.trust_remote_code}


@dataclass(frozen=True)
class Loading(Placing):
    """Adds the flags that hold only for the model under study."""

    allow_pickle: options.AllowPickle = False
    adapter: options.Adapter = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.", rich_help_panel=_MODEL)] = None

    def model(self, name: str, **changes: Any) -> "Model":
        """Load the model under study, with its adapter and revision."""
        return self.load(name, self.adapter, revision=self.revision, **changes)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"allow_pickle": self.allow_pickle}


@dataclass(frozen=True)
class LoadingToTrain(Loading):
    adapter: Annotated[str | None, Option(hidden=True)] = None
    """Taken only so that the study can say why it trains no adapter on top of another."""


@dataclass(frozen=True)
class Backend:
    """The flags that choose the engine that generates."""

    backend: Annotated[str, Option(metavar="lab|vllm", help="The engine that generates.", rich_help_panel=_MODEL)] = (
        "lab"
    )
    backend_options: BackendOptions = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {"backend": self.backend, "backend_options": _json_object(self.backend_options, "--backend-options")}


@dataclass(frozen=True)
class Spreading:
    """The flags that spread a command's work over Ray workers."""

    ray: Annotated[
        str | None,
        Option(
            metavar="[ADDRESS]",
            help="Spread the work over Ray workers: on this machine, or on the cluster at HOST:PORT or auto.",
            rich_help_panel=_CLUSTER,
        ),
    ] = None
    workers: Annotated[
        int | None,
        Option(help="The default is as many as fit the free GPUs, or two a machine.", rich_help_panel=_CLUSTER),
    ] = None
    gpus_per_worker: Annotated[
        int | None,
        Option(help="The default is what the model needs. With 0, workers use CPUs.", rich_help_panel=_CLUSTER),
    ] = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.ray is None:
            raise InputError("--workers goes with --ray")
        if self.gpus_per_worker is not None and self.ray is None:
            raise InputError("--gpus-per-worker goes with --ray")

    @contextmanager
    def __call__(self) -> Iterator[Callable[["Model"], "Model"]]:
        """Yield a function that puts a model on the workers. Without --ray, it gives the model back as it is."""
        if self.ray is None:
            yield lambda model: model
            return
        with lab.Cluster(self.ray, self.workers, self.gpus_per_worker) as cluster:

            def spread(model: "Model") -> "Model":
                shared = cluster.spread(model)
                say(f"{shared.workers} workers hold the model.", stderr=True)
                return shared

            yield spread


def with_empty_values(arguments: Sequence[str]) -> list[str]:
    """Give a bare --ray or --verify an empty value, because typer has no flag whose value may be left out."""
    completed = []
    for word, after in pairwise([*arguments, ""]):
        is_bare = word in _OPTIONAL_VALUES and not _OPTIONAL_VALUES[word].fullmatch(after)
        completed.append(f"{word}=" if is_bare else word)
    return completed


def _json_object(text: str | None, flag: str) -> dict[str, Any] | None:
    value = None if text is None else parse_json(text, flag)
    if not isinstance(value, dict | None):
        raise InputError(f"{flag} takes a JSON object")
    return value
