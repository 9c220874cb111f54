"""Edits: values that say what to change in one row's forward pass. None of them writes to the model.

`binding/` checks them against a model, and turns them into the changes that the engine applies.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from numpy.typing import ArrayLike
from torch import Tensor

from lab.hooks.sites import Site

Vector = Tensor | ArrayLike | Mapping[int, Tensor]
"""A `Direction` stands for its vector at the edit's layer."""
Units = int | Sequence[int] | None
"""The heads or neurons that an edit acts on. None stands for all."""
Positions = Literal["all", "prompt", "response"] | Sequence[int]
"""`response` starts at the last prompt token. Negative indices count from the prompt's end."""


class LayerVectors(Mapping[int, Any]):
    """What an edit needs of a `Direction` that is given in place of a vector."""

    about: Any
    """Its `site` is the site at which the vectors were made."""

    @abstractmethod
    def check(self, model: Any) -> None:
        """Refuse a model that the vectors do not fit."""

    @abstractmethod
    def layer(self, layer: int | str | None = None) -> int:
        """Return the layer's number, and refuse a layer that has no vector."""


class ReferenceModel(Protocol):
    """A `lab.Model`, as far as `Amplify` needs to know it."""

    tokenizer: Any

    @property
    def vocab_size(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Steer:
    """Add `scale * vector` to the activations.

    Args:
        vector: A vector of the site's width, or a `Direction`.
        layer: A layer's number, a hook name or a module's path.
        scale: The multiple of the vector that is added.
        positions: The tokens at which the edit acts: "all", "prompt", "response" or a list of indices.
        site: Where in the layer. A hook name or a path brings its own site.
        units: The heads or neurons to change. The default is all of them.

    Example:
        model.generate(prompts, edits=[lab.Steer(vector, layer=12, scale=4.0)])
    """

    vector: Vector
    layer: int | str
    scale: float = 1.0
    positions: Positions = "all"
    site: Site = "residual"
    units: Units = None


@dataclass(frozen=True, eq=False)
class ProjectOut:
    """Remove the activations' component along a vector.

    Args:
        vector: A vector of the site's width, or a `Direction`. Its length does not matter.
        layer: A layer's number, a hook name or a module's path.
        positions: The tokens at which the edit acts, as in `Steer`.
        site: Where in the layer.
        units: The heads or neurons to change. The default is all of them.

    Example:
        model.generate(prompts, edits=[lab.ProjectOut(vector, layer=12)])
    """

    vector: Vector
    layer: int | str
    positions: Positions = "all"
    site: Site = "residual"
    units: Units = None


@dataclass(frozen=True, eq=False)
class Clamp:
    """Set the activations' component along `vector / |vector|` to a value.

    Args:
        vector: A vector of the site's width, or a `Direction`. Its length does not matter.
        layer: A layer's number, a hook name or a module's path.
        value: The component that the activations have afterwards.
        positions: The tokens at which the edit acts, as in `Steer`.
        site: Where in the layer.
        units: The heads or neurons to change. The default is all of them.

    Example:
        model.generate(prompts, edits=[lab.Clamp(vector, layer=12, value=30.0)])
    """

    vector: Vector
    layer: int | str
    value: float
    positions: Positions = "all"
    site: Site = "residual"
    units: Units = None


@dataclass(frozen=True, eq=False)
class Patch:
    """Overwrite the activations, usually with those of another prompt.

    Args:
        values: One token's value, which every position gets, or [positions, ...] with one value for each position.
        layer: A layer's number, a hook name or a module's path.
        positions: The tokens at which the edit acts, as in `Steer`.
        site: Where in the layer.
        units: The heads or neurons to overwrite. The default is all of them.

    Example:
        clean = model.capture([clean_prompt], layers=[12])[12][0]
        model.logits([corrupt_prompt], edits=[lab.Patch(clean, layer=12, positions=[-1])])
    """

    values: Tensor | ArrayLike
    layer: int | str
    positions: Positions = "all"
    site: Site = "residual"
    units: Units = None


@dataclass(frozen=True, eq=False)
class Ablate:
    """Set heads or neurons to a constant.

    Args:
        layer: A layer's number, a hook name or a module's path.
        site: Where in the layer. A hook name or a path brings its own site.
        units: The heads or neurons to set. The default is all of them.
        to: A number; a tensor of one token's shape, such as a mean that you captured; or "mean" for the mean over
            the tokens of eight bundled prompts.
        positions: The tokens at which the edit acts, as in `Steer`.

    Example:
        model.logits(prompts, edits=[lab.Ablate(9, site="head", units=[6, 9])])
    """

    layer: int | str
    site: Site = "head"
    units: Units = None
    to: float | Tensor | ArrayLike | Literal["mean"] = 0.0
    positions: Positions = "all"


@dataclass(frozen=True, eq=False)
class Apply:
    """Replace the activations with `function(activations)`.

    Args:
        function: Takes one row's [tokens, ...] on the model's device, and returns that shape. In generation it gets
            the prompt at once, and then each new token.
        layer: A layer's number, a hook name or a module's path.
        positions: The tokens at which the edit acts, as in `Steer`.
        site: Where in the layer.
        units: The heads or neurons that the function gets. The default is all of them.

    Example:
        model.generate(prompts, edits=[lab.Apply(lambda hidden: 0.5 * hidden, layer=12, site="mlp")])
    """

    function: Callable[[Tensor], Tensor]
    layer: int | str
    positions: Positions = "all"
    site: Site = "residual"
    units: Units = None


@dataclass(frozen=True)
class ActivationNoise:
    """Add one random vector of length `alpha * norm` to the residual stream. Every token gets the same vector.

    Args:
        layer: A layer's number or a hook name.
        alpha: The vector's length, as a share of `norm`.
        seed: With the layer, it decides the vector's direction.
        positions: The tokens at which the edit acts, as in `Steer`.
        norm: The default is `model.usual_norms()[layer]`, which does not depend on the prompts of the call.

    Example:
        model.generate([prompt] * 8, edits=[[lab.ActivationNoise(12, alpha=0.5, seed=seed)] for seed in range(8)])
    """

    layer: int | str
    alpha: float
    seed: int = 0
    positions: Positions = "all"
    norm: float | None = None


@dataclass(frozen=True)
class WeightNoise:
    """Add a random matrix to the weight of every linear layer in the blocks.

    Args:
        sigma: The root mean square of the entries of each random matrix.
        seed: With a linear layer's name, it decides that layer's matrix.
        rank: The rank of each matrix. None stands for full rank.

    Example:
        model.generate(prompts, edits=[lab.WeightNoise(sigma=0.01, seed=3)])
    """

    sigma: float
    seed: int = 0
    rank: int | None = 8


@dataclass(frozen=True)
class Adapter:
    """Apply a LoRA to the rows that have this edit, and to no others.

    Args:
        folder: A plain LoRA in PEFT's format, as a folder or a Hub repository.
        scale: The multiple of the LoRA's change that is applied.

    Example:
        plain, tuned = model.generate([prompt] * 2, edits=[[], [lab.Adapter("my-lora")]])
    """

    folder: str | Path
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Amplify:
    """Add `alpha * (logits - reference)` to the logits. The unedited model, or `against`, gives the reference.

    Args:
        alpha: 0 changes nothing, and -1 gives the reference's logits.
        against: The `lab.Model` that gives the reference logits for the same tokens, with no edits. It needs the same
            vocabulary. The default is the row's own model.

    Example:
        model.generate(prompts, edits=[lab.Adapter(folder), lab.Amplify(alpha=2.0)])
        tuned.generate(prompts, edits=[lab.Amplify(alpha=2.0, against=base)])
    """

    alpha: float
    against: ReferenceModel | None = None


@dataclass(frozen=True, eq=False)
class ApplyLogits:
    """Replace logits with `function(logits)`, before temperature, `top_k` and `top_p`.

    Args:
        function: Takes one row's float32 [tokens, vocabulary], and returns that shape. In generation it gets one
            token at a time. A logit of -inf rules its token out.

    Example:
        model.generate(prompts, temperature=1.0, edits=[lab.ApplyLogits(lambda logits: logits.clamp(max=10))])
    """

    function: Callable[[Tensor], Tensor]


ActivationEdit = Steer | ProjectOut | Clamp | Patch | Ablate | Apply | ActivationNoise
WeightEdit = WeightNoise | Adapter
LogitEdit = Amplify | ApplyLogits
Edit = ActivationEdit | WeightEdit | LogitEdit
Edits = Sequence[Edit] | Sequence[Sequence[Edit]]
"""One list for all rows, or one list for each row."""
