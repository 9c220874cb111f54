"""Lists the contenders for each work, and the targets that ours has to reach."""

from importlib.util import find_spec
from typing import NamedTuple

from experiments.benchmark.batching import Batching, by_cell, sorted_in_cell, sorted_overall
from experiments.benchmark.setups import Setup


class Contender(NamedTuple):
    """A library, together with a way of batching the rows."""

    name: str
    library: str
    """The import name. Its driver is `contenders/with_<library>.py`."""
    batching: Batching = sorted_overall
    edited: bool = True

    @property
    def installed(self) -> bool:
        return find_spec(self.library) is not None


class Target(NamedTuple):
    """The fastest of `rivals` that ran should take at least `ratio` times as long as ours."""

    label: str
    rivals: tuple[Contender, ...]
    ratio: float


OURS = Contender("ours", "lab")
UNSTEERED = Contender("ours, unsteered", "lab", edited=False)
PADDED = Contender("transformers, a padded batch a cell", "transformers", by_cell)
IN_CELL = Contender("transformers, sorted in each cell", "transformers", sorted_in_cell)
SORTED = Contender("transformers, all rows sorted", "transformers")
NNSIGHT = Contender("nnsight, all rows sorted", "nnsight")
LENS = Contender("TransformerLens, all rows sorted", "transformer_lens")
PEFT_PADDED = Contender("PEFT, a padded batch a draw", "peft", by_cell)
PEFT_SORTED = Contender("PEFT, sorted in each draw", "peft", sorted_in_cell)
PEFT_ROWS = Contender("PEFT, one call a row", "peft", by_cell)

_PEERS = {
    "activation": (PADDED, IN_CELL, SORTED, NNSIGHT, LENS),
    "weight": (PEFT_PADDED, PEFT_SORTED),
    "thompson": (PEFT_ROWS,),
    "decode": (SORTED,),
    "capture": (SORTED, NNSIGHT, LENS),
    "hybrid": (SORTED,),
}
MAX_TIMES_FLOOR_ON_CPU = {"weight": 1.3, "decode": 1.3}
"""In these works, ours should take at most so many times as long as the floor."""


def contenders(work: str, setup: Setup, only_ours: bool) -> list[Contender]:
    """List who runs a work. Ours comes first."""
    ours = [OURS, UNSTEERED] if work == "decode" else [OURS]
    if only_ours or (work == "decode" and not setup.decode_peer):
        return ours
    return [*ours, *_PEERS[work]]


def targets(work: str, setup: Setup) -> list[Target]:
    """List a work's targets on the setup's device."""
    peers = _PEERS[work]
    unsteered = Target("our unsteered rate", (UNSTEERED,), 0.9)
    on_cpu = {
        "activation": [Target("the padded baseline", (PADDED,), 3.5), Target("the best peer", peers, 2.4)],
        "weight": [Target("PEFT", peers, 1.5)],
        "thompson": [Target("one PEFT call a row", peers, 2)],
        "decode": [unsteered],
        "capture": [Target("the best peer", peers, 2)],
        "hybrid": [Target("transformers", peers, 1.4)],
    }
    on_gpu = {
        "activation": [Target("the padded baseline", (PADDED,), 8)],
        "weight": [Target("PEFT", peers, 4)],
        "thompson": [Target("one PEFT call a row", peers, 8)],
        "decode": [unsteered, Target("transformers", peers, 2)],
        "capture": [Target("the best peer", peers, 2)],
    }
    return on_gpu.get(work, []) if setup.device == "cuda" else on_cpu[work]
