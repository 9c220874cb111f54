"""The settings with which a persona vector is extracted."""

from pydantic import Field

from lab.runs.settings import Settings


class PersonaSettings(Settings):
    samples: int = Field(
        default=1, ge=1, description="Generate this many pairs of replies for each instruction and question"
    )
    temperature: float = Field(default=1.0, ge=0, description="Sample replies at this temperature, where 0 is greedy")
    max_new_tokens: int = Field(default=64, ge=1, description="Stop each reply after this many tokens")
    least_pairs: int = Field(default=10, ge=2, description="Make no vector if fewer pairs than this pass the judge")
    seed: int = Field(default=0, description="Every random draw follows from this number")
