"""The flags that name the model from which the audited one was tuned."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lab.cli.loading import Loading
from lab.errors import InputError

if TYPE_CHECKING:
    from lab.hooks.model import Model


@dataclass(frozen=True)
class BaseChoice:
    base: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Name the model that MODEL was tuned from. With --adapter, the default is MODEL without the adapter.",
            rich_help_panel="Model",
        ),
    ] = None
    no_base: Annotated[
        bool, Option("--no-base", help="Use no base model, even with --adapter.", rich_help_panel="Model")
    ] = False

    def __post_init__(self) -> None:
        if self.base and self.no_base:
            raise InputError("give --base or --no-base, not both")

    def load(self, loading: Loading, tuned: "Model") -> "Model | None":
        """Load the base that the flags name, or else the tuned model without its adapter. Give None if it has none."""
        if self.base:
            return loading.load(self.base, None)
        record = tuned.describe()
        if self.no_base or not record.adapter:
            return None
        return loading.load(record.name, None, revision=record.revision)
