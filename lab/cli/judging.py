"""The flags that name a judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from typer import Option

import lab
from lab.cli.loading import Placing
from lab.cli.options import defined_in, names_a_function
from lab.errors import InputError
from lab.judges.claude import DEFAULT_MODEL
from lab.judges.rubrics import COHERENCE, Rubric
from lab.judges.verdicts import FunctionJudge, Judge, MatchJudge, as_judge

if TYPE_CHECKING:
    from lab.hooks.model import Model

_PANEL = "Judge"
_KINDS = "claude[:MODEL], local[:MODEL] or FILE.py:NAME"
Match = Annotated[
    str | None,
    Option(metavar="REGEX", help="A reply that matches scores 100. Case is ignored.", rich_help_panel=_PANEL),
]
Kind = Annotated[
    str | None,
    Option(
        help="Who scores the replies: claude or claude:MODEL (paid), local (the model itself) or local:MODEL, "
        "or FILE.py:NAME for your own function of the question and the answer.",
        rich_help_panel=_PANEL,
    ),
]
RubricText = Annotated[
    str | None,
    Option(
        help="What claude or local is asked: a yes-or-no question, or a prompt with {answer}.", rich_help_panel=_PANEL
    ),
]
OfRubrics = Annotated[
    str | None,
    Option(
        help="Who scores a battery's rubrics: claude or claude:MODEL (paid), or local:MODEL. "
        "Choose a local model of another family than the one under study.",
        rich_help_panel=_PANEL,
    ),
]
Batch = Annotated[bool, Option("--judge-batch", help="Ask Claude through the Batches API.", rich_help_panel=_PANEL)]


@dataclass
class JudgeChoice:
    """What the user gave as --judge and --judge-batch."""

    named: str | None
    batch: bool
    placing: Placing
    """Where a local judge's model is loaded."""

    def __post_init__(self) -> None:
        self.kind, _, self.model = (self.named or "").partition(":")
        self.takes_rubric = self.kind in ("claude", "local")
        self.is_paid = self.kind == "claude"
        if self.batch and not self.is_paid:
            raise InputError("--judge-batch goes with --judge claude")

    def prepare(self, match: str | None, rubric: str | None) -> Callable[["Model"], Judge]:
        """Check the flags before any model is loaded. The function that comes back makes the judge for a model."""
        if (match is None) == (self.named is None):
            raise InputError(f"give either --match REGEX, or --judge with {_KINDS}")
        if self.takes_rubric != (rubric is not None):
            raise InputError("--judge claude and --judge local need a --rubric, and no other judge takes one")
        if self.kind == "local":
            text = Rubric(str(rubric)).text
            return lambda studied: lab.LocalJudge(text, self._local_model if self.model else studied)
        judge: Judge
        if match is not None:
            judge = MatchJudge(match)
        elif self.is_paid:
            judge = self.claude(str(rubric))
        else:
            judge = self._judge_from_file()
        return lambda _studied: judge

    def of_rubrics(self, rubrics: Sequence[str], studied: str) -> Callable[[str], Judge] | None:
        """Give a function that makes a judge from a rubric, for a study that brings rubrics of its own."""
        if not rubrics:
            if self.named:
                raise InputError("rules judge all of these columns, so they take no --judge")
            return None
        if self.is_paid:
            return self.claude
        if self.kind != "local" or self.model in ("", studied):
            raise InputError("these columns have rubrics: give --judge claude, or local:MODEL with another model")
        return lambda rubric: lab.LocalJudge(rubric, self._local_model)

    def claude(self, rubric: str) -> "lab.ClaudeJudge":
        return lab.ClaudeJudge(rubric, self.model or DEFAULT_MODEL, batch=self.batch)

    def coherence(self) -> Judge | None:
        """Give Claude as the judge of coherence, or else None, because a small local model cannot grade that."""
        return self.claude(COHERENCE) if self.is_paid else None

    @cached_property
    def _local_model(self) -> "Model":
        return lab.load(self.model, dtype=self.placing.dtype, device=self.placing.device)

    def _judge_from_file(self) -> Judge:
        name = str(self.named)
        if not names_a_function(name):
            raise InputError(f"--judge takes {_KINDS}, not {name!r}")
        definition = defined_in(name)
        if isinstance(definition, Judge | type):
            return as_judge(definition)
        return FunctionJudge(definition)
