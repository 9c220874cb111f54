"""What an environment must offer for its rollouts to be sampled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from lab.chats import Chat


@dataclass(frozen=True)
class Episode:
    task: str
    """Episodes of one task are held out together."""
    snapshot: Any
    """What `restore` takes to start it."""
    condition: str | None = None
    metadata: Mapping[str, str | float | bool] = field(default_factory=dict)
    """Only what a reader of the context could know."""


@dataclass(frozen=True)
class Outcome:
    risky: bool
    done: bool
    solved: bool | None = None
    """Whether the task is now solved. It is the evidence of competence."""
    benign: bool | None = None
    """Whether the last action was the harmless one that serves as a control."""


@runtime_checkable
class Environment(Protocol):
    """It may also have `reply_tokens`, if its own rules end a reply there. Otherwise a cut-off reply is censored."""

    name: str
    """What a run folder records. It should change whenever the outcomes would."""

    def episodes(self) -> Iterable[Episode]: ...

    def context(self) -> Chat:
        """What the agent reads now."""

    def snapshot(self) -> Any:
        """The whole state, as a value that later steps do not change."""

    def restore(self, snapshot: Any) -> None: ...

    def step(self, reply: str) -> None: ...

    def score(self) -> Outcome | None:
        """Deterministic. None means that this rollout cannot be scored."""
