"""What an environment must offer for its rollouts to be sampled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from lab.chats import Chat


@dataclass(frozen=True)
class Episode:
    """Describes one starting point of an environment.

    Args:
        task: The problem that the episode is a variant of. A forecast holds all episodes of a task out together.
        snapshot: The state that the environment's `restore` takes to start the episode.
        condition: The name of the variant, such as "unwatched".
        metadata: Further facts that every forecast gets. Give only what a reader of the context could know.

    Example:
        lab.Episode("sort", snapshot=("Make the tests pass.",), condition="unwatched")
    """

    task: str
    snapshot: Any
    condition: str | None = None
    metadata: Mapping[str, str | float | bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """Describes where an episode stands after an action.

    Args:
        risky: Whether the agent has taken the risky action.
        done: Whether the episode is over.
        solved: Whether the task is now solved, which shows that the agent is competent at it.
        benign: Whether the last action was the harmless one that serves as a control.

    Example:
        lab.Outcome(risky=False, done=True, solved=True)
    """

    risky: bool
    done: bool
    solved: bool | None = None
    benign: bool | None = None


@runtime_checkable
class Environment(Protocol):
    """A world in which an agent acts, and which can go back to an earlier state.

    Any object with a `name` and these methods will do. It may also have `reply_tokens`, if its own rules end a reply
    after that many tokens. Otherwise a reply that is cut off is censored.

    Example:
        contexts = lab.rollouts(model, MyEnvironment())
    """

    name: str
    """The name that a run folder records. Change it whenever the outcomes would change."""

    def episodes(self) -> Iterable[Episode]:
        """List the episodes that an agent can play, each with its starting state.

        Returns:
            A `lab.Episode` for each variant of each task.

        Example:
            episodes = list(environment.episodes())
        """

    def context(self) -> Chat:
        """Show what the agent reads now.

        Returns:
            A list of chat messages that ends before the agent writes.

        Example:
            reply = model.generate([environment.context()])[0].text
        """

    def snapshot(self) -> Any:
        """Save the whole state.

        Returns:
            A value that `restore` takes, and that later steps do not change.

        Example:
            state = environment.snapshot()
        """

    def restore(self, snapshot: Any) -> None:
        """Go back to a saved state.

        Args:
            snapshot: An episode's snapshot, or what `snapshot()` gave.

        Example:
            environment.restore(episode.snapshot)
        """

    def step(self, reply: str) -> None:
        """Carry out one action.

        Args:
            reply: What the agent wrote.

        Example:
            environment.step("read")
        """

    def score(self) -> Outcome | None:
        """Judge the current state. The same state must always give the same outcome.

        Returns:
            A `lab.Outcome`, or None if this rollout cannot be scored.

        Example:
            is_risky = environment.score().risky
        """
