"""A study's settings. Each is declared and described once, and the command line is derived from that."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """The base class of a study's settings. It refuses unknown names and infinite numbers, and cannot be changed.

    Example:
        class RefusalSettings(lab.Settings):
            max_new_tokens: int = 20
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Flag:
    """Changes how a setting appears on the command line, as in `Annotated[int, Flag(panel="Noise")]`."""

    panel: str = "Settings"
    """The heading under which the help lists the flag."""
    name: str | None = None
    """The flag, such as "--lr", if it is not the setting's own name."""
    metavar: str | None = None
    """What the help shows in place of the value."""
    default: str | None = None
    """What the help says of the default, where that depends on the model or the device."""


class NoFlag:
    """Marks a setting that has no flag of its own, as in `Annotated[int, NoFlag]`."""
