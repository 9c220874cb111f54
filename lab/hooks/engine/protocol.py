"""What a `Model` asks of its engine. The local engine, the Ray engine and the vLLM engine all provide it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Row

if TYPE_CHECKING:
    from lab.hooks.engine.gradients.passes import GradientPasses
    from lab.hooks.engine.local import LocalEngine

T = TypeVar("T")


class RawReply(NamedTuple):
    """The new tokens of one row, without its stop token, and its activations by layer."""

    ids: list[int]
    stopped: bool
    activations: dict[int, Tensor]


@runtime_checkable
class Engine(Protocol):
    """Runs rows through a model, and returns one result for each row, in the rows' order."""

    backend: str
    """The name that a run folder records for what generates the replies: "lab" or "vllm"."""
    on_remote_work: list[Callable[[float], None]]
    """Each of these is told how many tokens ran in another process, where this process's hooks cannot count them."""

    @property
    def local(self) -> "LocalEngine":
        """The engine that runs this process's own copy of the model."""

    @property
    def gradients(self) -> "GradientPasses":
        """The backward passes. They always run in this process, because gradients are too large to send."""

    @property
    def workers(self) -> int:
        """How many tasks can run at the same time."""

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        """Run functions, and yield each one's index and result. On a cluster they finish in any order."""

    def capture(self, rows: Sequence[Row], read: Read) -> list[dict[int, Tensor]]:
        """Give each row's activations by layer."""

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[RawReply]:
        """Continue each row until it draws one of `stop_ids`, or has `new_tokens` new tokens."""

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        """Give the log-probability of each reply token of each row, on the CPU."""

    def logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        """Give each row's logits [tokens that are read, vocabulary] on the CPU. None is the whole vocabulary."""
