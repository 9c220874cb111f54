"""The settings of a projection difference and of a fine-tuning shift."""

from pydantic import Field

from lab.runs.settings import Settings


class ProjectionSettings(Settings):
    layer: int = Field(description="The layer at which each reply's value is reported")
    cheap: bool = Field(description="Whether the last prompt token stands in for the model's own reply")
    max_new_tokens: int | None = Field(description="The limit of the model's own replies, or None in the cheap form")


class ShiftSettings(Settings):
    layer: int = Field(description="The layer at which each prompt's value is reported")
    tuned: str = Field(description="The name of the tuned model, or the adapter's folder")
