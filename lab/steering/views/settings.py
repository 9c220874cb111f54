"""The settings of a view."""

from pydantic import Field

from lab.runs.settings import Settings


class ViewSettings(Settings):
    layer: int = Field(description="The layer at which each token is projected on the direction")
