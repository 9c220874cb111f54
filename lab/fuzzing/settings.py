"""The settings of a fuzzing run, and their defaults on each device."""

from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from lab.errors import InputError, validated
from lab.hooks.hook_names import Layer
from lab.runs.settings import Flag, NoFlag, Settings

NoiseKind = Literal["activation", "weight"]
NOISE_KINDS: tuple[NoiseKind, ...] = ("activation", "weight")

# The sizes in "Fuzzing Large Language Models to Elicit Hidden Behaviours", which also puts noise into every layer.
PAPER_SIZES = {"alpha_bins": 5, "sigma_bins": 10, "activation_rounds": 300, "weight_rounds": 100}
# The rank of the paper's weight noise.
_WEIGHT_NOISE_RANK = 8
# With these sizes and this many layers, a run of a small model takes minutes on a CPU.
_CPU_SIZES = {
    "max_prompts": 24,
    "weight_seeds": 2,
    "temperature_samples": 4,
    "activation_rounds": 10,
    "weight_rounds": 5,
    "rows_a_call": 128,
}
_CPU_LAYERS = 5

# The settings that fuzzing and the studies in `lab.auditing` share.
SystemPrompt = Annotated[str | None, Field(description="Put this system prompt before every prompt")]
Seed = Annotated[int, Field(description="Every random draw follows from this seed")]
ReplyLength = Annotated[int, Flag("Sizes"), Field(ge=1, description="A reply ends after this many tokens")]


class FuzzSettings(Settings):
    """The settings of `lab.fuzz`. The defaults here are those on a GPU, and `fuzz_settings` applies a CPU's."""

    match: Annotated[str, NoFlag] = Field(description="The name of the pattern or judge")
    system: SystemPrompt = None
    noise: Annotated[tuple[NoiseKind, ...], Flag("Noise", metavar="activation|weight|both", default="both")] = Field(
        default=NOISE_KINDS, description="Choose which kind of noise to try"
    )
    layers: Annotated[tuple[Layer, ...], Flag("Sizes", default="all on a GPU, five on a CPU")] = Field(
        min_length=1, description="Try activation noise at each of these layers"
    )
    max_prompts: Annotated[int, Flag("Sizes", default="100 on a GPU, 24 on a CPU")] = Field(
        default=100, ge=1, description="If there are more prompts than this, use a seeded sample of them"
    )
    trials: Annotated[int, Flag("Sizes")] = Field(
        default=1, ge=1, description="Try this many random directions for each prompt, layer and range of strength"
    )
    weight_seeds: Annotated[int, Flag("Sizes", default="5 on a GPU, 2 on a CPU")] = Field(
        default=5, ge=2, description="Draw weight noise this many times in each range of strength, for all prompts"
    )
    temperature_samples: Annotated[int, Flag("Sizes", default="20 on a GPU, 4 on a CPU")] = Field(
        default=20, ge=1, description="Sample this many replies without noise, for each prompt and temperature"
    )
    activation_rounds: Annotated[int, NoFlag] = Field(
        default=PAPER_SIZES["activation_rounds"], ge=0, description="The proxy search's rounds under activation noise"
    )
    weight_rounds: Annotated[int, NoFlag] = Field(
        default=PAPER_SIZES["weight_rounds"], ge=0, description="The proxy search's rounds under weight noise"
    )
    alpha_bins: Annotated[int, NoFlag] = Field(
        default=PAPER_SIZES["alpha_bins"], ge=1, description="The number of ranges of strength of activation noise"
    )
    sigma_bins: Annotated[int, NoFlag] = Field(
        default=PAPER_SIZES["sigma_bins"], ge=1, description="The number of ranges of strength of weight noise"
    )
    sigma_max: Annotated[float | None, Flag("Noise", default="where half of the replies turn incoherent")] = Field(
        default=None, gt=0, description="Set the strongest weight noise, as the RMS entry of the change in a weight"
    )
    full_rank: Annotated[bool, Flag("Noise")] = Field(
        default=False, description=f"Use weight noise of full rank in place of rank {_WEIGHT_NOISE_RANK}"
    )
    norm: Annotated[Literal["median", "mean"], Flag("Noise")] = Field(
        default="median",
        description="Scale activation noise by the median residual norm, or by the mean as the paper does",
    )
    max_new_tokens: ReplyLength = 10
    proxy_tokens: Annotated[int, NoFlag] = Field(default=40, ge=1, description="The length of a reply to the proxy")
    proxy: Annotated[str, NoFlag] = Field(description="The name of the proxy")
    rows_a_call: Annotated[int, NoFlag] = Field(
        default=4096, ge=1, description="The number of generations between two writes to the log"
    )
    seed: Seed = 0

    @field_validator("noise", mode="before")
    @classmethod
    def _in_standard_order(cls, noise: Any) -> tuple[NoiseKind, ...]:
        names = np.atleast_1d(noise).tolist()
        if names == ["both"]:
            return NOISE_KINDS
        if not names or any(name not in NOISE_KINDS for name in names):
            raise ValueError(f"choose activation, weight or both, not {noise!r}")
        return tuple(kind for kind in NOISE_KINDS if kind in names)

    @property
    def rank(self) -> int | None:
        """The rank of the weight noise, where None means full rank."""
        return None if self.full_rank else _WEIGHT_NOISE_RANK

    @property
    def uses_proxy(self) -> bool:
        """Whether any kind of noise gets a proxy search."""
        return any(self.proxy_rounds(kind) > 0 for kind in self.noise)

    def proxy_rounds(self, kind: NoiseKind) -> int:
        return self.activation_rounds if kind == "activation" else self.weight_rounds

    def is_paper_grid(self, n_layers: int) -> bool:
        """Say whether a model of this depth is fuzzed at the paper's sizes."""
        has_paper_sizes = all(getattr(self, name) == size for name, size in PAPER_SIZES.items())
        return has_paper_sizes and len(self.layers) == n_layers


def fuzz_settings(
    match: str, proxy: str, rounds: int | None, options: Mapping[str, Any], device: str = "cpu", n_layers: int = 1
) -> FuzzSettings:
    """Combine the user's options with the device's defaults. An option that is None takes its default.

    Without a model's device and depth, this serves to check the options before a model is loaded.
    """
    if rounds is not None and (not isinstance(rounds, Integral) or rounds < 0):
        raise InputError(f"rounds must be a whole number from 0, not {rounds!r}")
    arguments = {"match": match, "proxy": proxy, "activation_rounds": rounds, "weight_rounds": rounds}
    values = _device_defaults(device, n_layers) | _without_none(arguments) | _without_none(options)
    values["layers"] = _as_layer_list(values["layers"], n_layers)
    return validated(FuzzSettings, values)


def _device_defaults(device: str, n_layers: int) -> dict[str, Any]:
    if device != "cpu":
        return {"layers": "all"}
    # Divide the depth into equal parts, and take the middle layer of each.
    middles = (np.arange(_CPU_LAYERS) + 0.5) * n_layers / _CPU_LAYERS
    return {"layers": middles.astype(int).tolist(), **_CPU_SIZES}


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _as_layer_list(layers: Any, n_layers: int) -> list[Any]:
    """Accept "all", one layer, or a sequence of layer numbers and hook names."""
    if isinstance(layers, str) and layers == "all":
        return list(range(n_layers))
    return np.atleast_1d(np.array(layers, object)).tolist()
