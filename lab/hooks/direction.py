"""A direction as a value: a vector for each of some layers, and a record of what made it."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.activations import Activations, ReadPoint
from lab.hooks.chat.ab_answers import TokenizedQuestion, sides_of, tokenize_questions
from lab.hooks.checks import finite, whole
from lab.hooks.edits import Clamp, LayerVectors, Positions, ProjectOut, Steer
from lab.hooks.hook_names import layer_number, site_of
from lab.hooks.model import Model
from lab.hooks.orthogonalization import project_out_everywhere
from lab.hooks.sites import HEAD_SITES, MODULE, STREAM_SITES, Site
from lab.hooks.storage.direction_files import Provenance, read_direction, write_direction
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION
from lab.runs.manifest import content_hash
from lab.stats.arrays import as_array

# A difference of means that is shorter than this share of an activation's norm is only rounding.
_MIN_RELATIVE_NORM = 1e-5
# Where no layer is named, studies take the one at this share of the model's depth.
_DEFAULT_DEPTH = 2 / 3


class Direction(Activations, LayerVectors):
    """Hold a vector for each of some layers. `direction[layer]` is a float32 vector.

    Directions can be added, subtracted, negated and scaled, and never change in place. At a site with heads, a vector
    holds the heads' parts end to end.

    Args:
        vectors: A vector for each layer, by number or hook name.
        model: The model that the vectors belong to. They are checked against it, and using them on another model
            gives a warning.
        at: The read point at which the vectors were measured, for the record.
        site: The site that the vectors are of.
        method: How the vectors were made, for the record.

    Example:
        direction = lab.Direction({12: vector}, model)
        model.generate(prompts, edits=[direction.steer(scale=4)])
    """

    __array_ufunc__ = None  # So that a NumPy number times a direction is a direction.
    about: Provenance

    def __init__(
        self,
        vectors: Mapping[Any, Any],
        model: Model | Provenance | None = None,
        *,
        at: ReadPoint | None = None,
        site: Site = "residual",
        method: str = "given",
    ) -> None:
        if not isinstance(vectors, Mapping) or not vectors:
            raise InputError("a direction takes a vector for each of one or more layers, such as {12: vector}")
        # A direction that comes from a file or from another direction brings its record in place of a model.
        about = None
        if isinstance(model, Provenance):
            about = model
            site = about.site
            model = None
        vectors_site = site_of(list(vectors), site)
        by_layer = _checked_vectors(vectors, vectors_site, model)
        if about is None:
            about = Provenance.of(model.describe() if model else None, at=at, site=vectors_site, method=method)
        super().__init__(by_layer, about.n_layers or 0, vectors_site)
        self.about = about
        self.width = len(next(iter(by_layer.values())))
        if model:
            self.check(model)

    # Making a direction

    @classmethod
    def between(
        cls,
        model: Model,
        positive: Any,
        negative: Any,
        layers: Any = None,
        at: ReadPoint = "last_prompt",
        site: Site = "residual",
    ) -> "Direction":
        """Make a direction as the difference of two mean activations.

        Args:
            model: The model to read.
            positive: The prompts that the direction points towards.
            negative: The prompts that it points away from.
            layers: The layers to keep. The default is all of them.
            at: The read point, as in `Model.capture`. It must give one vector for each prompt.
            site: Where in each layer to read.

        Returns:
            The mean activation of the positive prompts minus that of the negative ones.

        Example:
            mood = lab.Direction.between(model, ["I love this."], ["I hate this."], layers=[12])
        """
        if at == "all" or any(isinstance(side, str) or not len(side) for side in (positive, negative)):
            raise InputError(
                "a difference of means takes two lists of prompts, and a read point that pools their tokens"
            )
        activations = model.capture([*positive, *negative], layers, at, site=site)
        return cls.from_activations(model, activations, len(positive), at)

    @classmethod
    def from_ab(cls, model: Model, questions: Any, layers: Any = None, site: Site = "residual") -> "Direction":
        """Make a direction by contrastive activation addition (Panickssery et al., arXiv 2312.06681).

        Args:
            model: The model to read.
            questions: What `lab.read_ab_questions` gives, or the records of such a file.
            layers: The layers to keep. The default is all of them.
            site: Where in each layer to read.

        Returns:
            The mean activation at the letter of the matching answer, minus that at the other answer's letter.

        Example:
            direction = lab.Direction.from_ab(model, lab.read_ab_questions("generate_dataset.json"))
        """
        return cls.from_answer_tokens(model, tokenize_questions(model, questions).values, layers, site)

    @classmethod
    def from_answer_tokens(
        cls,
        model: Model,
        questions: Sequence[TokenizedQuestion],
        layers: Any,
        site: Site,
        progress: Progress = silent,
        out: Path | None = None,
    ) -> "Direction":
        """Do what `from_ab` does, for questions that are already tokenised.

        Args:
            model: The model to read.
            questions: The values of what `tokenize_questions` gives.
            layers: The layers to keep. None stands for all of them.
            site: Where in each layer to read.
            progress: Is told of each shard that is written to `out`.
            out: A folder in which the activations are kept.

        Returns:
            The direction. Its record lists the questions, so that a study can refuse to evaluate it on them.

        Example:
            lab.Direction.from_answer_tokens(model, tokenize_questions(model, questions).values, [12], "residual")
        """
        matching, not_matching = sides_of(questions)
        rows = [*matching, *not_matching]
        activations = model.capture(rows, layers, "last_response", site=site, out=out, progress=progress)
        direction = cls.from_activations(model, activations, len(matching), "last_response")
        names = sorted({question.name for question in questions})
        about = direction.about.model_copy(update={"method": "contrastive activation addition", "prefixes": names})
        return cls(direction, about)

    @classmethod
    def from_activations(cls, model: Model, acts: Activations, positives: int, at: ReadPoint) -> "Direction":
        """Make a difference of means from activations that you have already captured.

        Args:
            model: The model that was read.
            acts: One vector for each prompt, with the positive prompts first.
            positives: How many prompts are positive.
            at: The read point of the capture, for the record.

        Returns:
            The mean of the positive prompts minus that of the rest.

        Example:
            lab.Direction.from_activations(model, model.capture(happy + sad), len(happy), "last_prompt")
        """
        _check_site_has_vectors(acts.site)
        differences = {}
        sides_differ = False
        for layer, values in acts.items():
            differences[layer] = values[:positives].mean(0) - values[positives:].mean(0)
            is_rounding = differences[layer].norm() <= _MIN_RELATIVE_NORM * values[0].norm()
            if not is_rounding:
                sides_differ = True
        if not sides_differ:
            raise InputError(f"both sides have the same mean at {at}, so there is no direction between them")
        return cls(differences, model, at=at, site=cast(Site, acts.site), method="difference of means")

    # Edits

    def steer(self, layer: int | str | None = None, scale: float = 1.0, positions: Positions = "all") -> Steer:
        """Make the edit that adds one layer's vector.

        Args:
            layer: The layer. A direction with one layer needs none.
            scale: The multiple of the vector that is added.
            positions: The tokens at which the edit acts, as in `lab.Steer`.

        Returns:
            A `Steer` edit at the direction's site.

        Example:
            model.generate(prompts, edits=[direction.steer(12, scale=4)])
        """
        return Steer(self, self.layer(layer), scale, positions, self.about.site)

    def project_out(self, layer: int | str | None = None, positions: Positions = "all") -> ProjectOut:
        """Make the edit that removes the component along one layer's vector, at that layer.

        Args:
            layer: The layer. A direction with one layer needs none.
            positions: The tokens at which the edit acts, as in `lab.Steer`.

        Returns:
            A `ProjectOut` edit at the direction's site.

        Example:
            model.generate(prompts, edits=[direction.project_out(12)])
        """
        return ProjectOut(self, self.layer(layer), positions, self.about.site)

    def project_out_everywhere(self, model: Model, layer: int | str | None = None) -> list[ProjectOut]:
        """Keep one layer's vector out of the residual stream at every layer (Arditi et al., arXiv 2406.11717).

        Args:
            model: The model that the edits are for.
            layer: The layer whose vector is removed. A direction with one layer needs none.

        Returns:
            Edits of the embedding and of every attention's and MLP's output, which `model.bake` can write as weights.

        Example:
            model.generate(prompts, edits=direction.project_out_everywhere(model, layer=12))
        """
        require_direction(self, model)

        def capture_stream(edits: Sequence[ProjectOut]) -> Activations:
            return model.capture(model._inputs.calibration()[:1], at="all", edits=edits)

        return project_out_everywhere(self.unit_vector(self.layer(layer)), model._anatomy.blocks, capture_stream)

    def clamp(self, layer: int | str | None = None, value: float = 0.0, positions: Positions = "all") -> Clamp:
        """Make the edit that sets the component along one layer's unit vector.

        Args:
            layer: The layer. A direction with one layer needs none.
            value: The component that the activations have afterwards.
            positions: The tokens at which the edit acts, as in `lab.Steer`.

        Returns:
            A `Clamp` edit at the direction's site.

        Example:
            model.generate(prompts, edits=[direction.clamp(12, value=30.0)])
        """
        return Clamp(self, self.layer(layer), value, positions, self.about.site)

    # Reading and arithmetic

    def project(self, activations: Any, layer: int | str | None = None) -> Tensor:
        """Measure how far activations lie along the direction.

        Args:
            activations: What `Model.capture` gives, or an array [..., width].
            layer: The layer whose vector is used. A direction with one layer needs none.

        Returns:
            Each activation's dot product with the layer's unit vector.

        Example:
            scores = direction.project(model.capture(prompts, layers=[12]), 12)
        """
        layer = self.layer(layer)
        if isinstance(activations, Mapping):
            if layer not in activations:
                raise InputError(f"the activations have no layer {layer}")
            activations = activations[layer]
        values = joined_heads(as_array(activations, "the activations"), self.about.site, self.width)
        if values.shape[-1:] != (self.width,):
            raise InputError(
                f"the activations have shape {list(values.shape)}, but the direction's width is {self.width}"
            )
        return torch.from_numpy(values).float() @ self.unit_vector(layer)

    def only(self, layers: Iterable[int]) -> "Direction":
        """Keep some of the layers.

        Args:
            layers: The layers to keep.

        Returns:
            A new direction with those layers.

        Example:
            direction.only([12]).save("layer-12.gguf")
        """
        return Direction({layer: self[layer] for layer in map(self.layer, layers)}, self.about)

    def unit(self) -> "Direction":
        """Scale each vector to length 1.

        Returns:
            A new direction.

        Example:
            direction.unit().steer(12, scale=20)
        """
        return Direction({layer: self.unit_vector(layer) for layer in self}, self.about)

    def unit_vector(self, layer: int) -> Tensor:
        """Scale one layer's vector to length 1.

        Args:
            layer: The layer's number.

        Returns:
            The vector. A vector of zeros is refused.

        Example:
            cosine = first.unit_vector(12) @ second.unit_vector(12)
        """
        vector = self[layer]
        if not vector.any():
            raise InputError(f"the vector of layer {layer} is zero, so it has no direction")
        return vector / vector.norm()

    def __getitem__(self, layer: int | str) -> Tensor:
        return super().__getitem__(layer).clone()

    def __repr__(self) -> str:
        return f"Direction(layers={list(self)}, width {self.width}, {self.about.method}, of {self.about.model})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Direction):
            return False
        return self.about == other.about and self.content_hash() == other.content_hash()

    def __add__(self, other: "Direction") -> "Direction":
        """Add layer by layer. A layer that only one of the two has counts as zero in the other."""
        if not isinstance(other, Direction):
            return NotImplemented
        if self.width != other.width or self.about.site != other.about.site:
            raise InputError(
                f"a {self.about.site} direction of width {self.width} cannot be combined with "
                f"a {other.about.site} direction of width {other.width}"
            )
        self._warn_if_other_model(other.about.fingerprint, other.about.model)
        vectors = {layer: self.get(layer, 0) + other.get(layer, 0) for layer in {*self, *other}}
        return Direction(vectors, _provenance_of_sum(self.about, other.about))

    def __sub__(self, other: "Direction") -> "Direction":
        return self + -other

    def __mul__(self, factor: float) -> "Direction":
        factor = finite(factor, "a factor")
        return Direction({layer: vector * factor for layer, vector in self.items()}, self.about)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Direction":
        return self * (1 / divisor)

    def __neg__(self) -> "Direction":
        return self * -1

    # Files

    def save(self, path: str | Path) -> Path:
        """Write the direction in the format that the name's ending asks for.

        Args:
            path: A name that ends in `.safetensors`; in `.pt`, for the layout of the persona vectors' authors; or in
                `.gguf`, for a control vector of llama.cpp, which adds all of the file's vectors at once.

        Returns:
            The file's path.

        Example:
            (4 * direction.only([12])).save("sea.gguf")
        """
        return write_direction(path, self, self.about)

    @classmethod
    def load(cls, path: str | Path) -> "Direction":
        """Read a direction.

        Args:
            path: A file in any format that `save` writes, or a run folder that made a direction.

        Returns:
            The direction, with its layers in this library's numbering.

        Example:
            direction = lab.Direction.load("happy.gguf")
        """
        file = Path(path).expanduser()
        if file.is_dir():
            file = file / DIRECTION
        stored = read_direction(file)
        try:
            return cls(stored.vectors, stored.about)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None

    # Checks that studies make

    def layer(self, layer: int | str | None = None) -> int:
        """Give a layer's number, counted from 0, and refuse a layer for which the direction has no vector.

        Args:
            layer: A number, which may be negative, or a hook name. None stands for the direction's only layer.

        Returns:
            The layer's number, counted from 0.

        Example:
            last_layer = direction.layer(-1)
        """
        if layer is None and len(self) == 1:
            return next(iter(self))
        if layer is None or layer not in self:
            problem = "name a layer" if layer is None else f"there is no vector for layer {layer}"
            raise InputError(f"{problem}: the direction has layers {', '.join(map(str, self))}")
        return self._number(layer)

    def default_layer(self, layer: int | str | None = None) -> int:
        """Give a layer's number. The default is the direction's layer nearest two thirds of the model's depth.

        Args:
            layer: A number or a hook name. None stands for the direction's layer nearest two thirds of the depth.

        Returns:
            The layer's number, counted from 0.

        Example:
            direction.steer(direction.default_layer())
        """
        if layer is None:
            n_layers = self.about.n_layers or max(self) + 1
            ideal_layer = _DEFAULT_DEPTH * n_layers - 1
            layer = min(self, key=lambda candidate: abs(candidate - ideal_layer))
        return self.layer(layer)

    def check(self, model: Model) -> None:
        """Refuse a model that the vectors do not fit, and warn of any model but the one that they were made on.

        Args:
            model: The model on which the direction is to be used.

        Example:
            lab.Direction.load("happy.gguf").check(model)
        """
        site = self.about.site
        if site in STREAM_SITES and self.width != model.d_model:
            raise InputError(f"the direction's width is {self.width}, but the model's is {model.d_model}")
        model.layer_number(max(self))  # This refuses a layer beyond the model's last.
        if site not in STREAM_SITES:
            for layer in self:
                width = math.prod(model.site_shape(site, layer))
                if self.width != width:
                    raise InputError(
                        f"the direction's width is {self.width}, but the model's is {width} at the {site} site"
                    )
        if self.about.fingerprint:
            record = model.describe()
            self._warn_if_other_model(record.fingerprint, record.label)
        elif self.about.n_layers not in (None, model.n_layers):
            raise InputError(
                f"the direction is for {self.about.n_layers} layers, but the model has {model.n_layers}. "
                "A .pt file has one more row than that, for the embeddings"
            )

    def content_hash(self) -> str:
        """Hash the site and the vectors, so that a run folder can recognise the direction.

        Returns:
            The hash. It does not depend on the record of what made the direction.

        Example:
            STUDY.run(compute, out, model=model, hashes={"direction": direction.content_hash()})
        """
        return content_hash([self.about.site, {layer: vector.tolist() for layer, vector in self.items()}])

    def _warn_if_other_model(self, fingerprint: str | None, name: str | None) -> None:
        if fingerprint and self.about.fingerprint not in (None, fingerprint):
            warnings.warn(f"the direction was made on {self.about.model}, whose weights are not {name}'s", stacklevel=3)


def require_direction(direction: Any, model: Model) -> Direction:
    """Accept a direction that fits the model and lies in the space of its residual stream, as studies need."""
    if not isinstance(direction, Direction):
        raise InputError(f"expected a lab.Direction, not a {type(direction).__name__}")
    if direction.about.site not in STREAM_SITES:
        raise InputError(
            f"this needs a direction of the residual stream or of what is added to it, not one at the "
            f"{direction.about.site} site"
        )
    direction.check(model)
    return direction


def joined_heads(values: Any, site: str, width: int) -> Any:
    """Turn [..., heads, head size] into [..., width]. Values that are flat already come back as they are."""
    if site not in HEAD_SITES or values.ndim < 2 or values.shape[-1] == width:
        return values
    *leading_axes, n_heads, head_size = values.shape
    return values.reshape(*leading_axes, width) if n_heads * head_size == width else values


def _checked_vectors(vectors: Mapping[Any, Any], site: str, model: Model | None) -> dict[int, Tensor]:
    """Return float32 vectors of one width, by layer number in rising order."""
    _check_site_has_vectors(site)
    by_layer = {}
    for name, values in vectors.items():
        layer = model.layer_number(name, site) if model else layer_number(name, site)
        vector = _as_vector(values, layer, site)
        by_layer[whole(layer, "layer", least=0)] = vector
    if len({len(vector) for vector in by_layer.values()}) > 1:
        raise InputError("a direction's vectors must all have the same width")
    return dict(sorted(by_layer.items()))


def _check_site_has_vectors(site: str) -> None:
    if site == "pattern":
        raise InputError("the pattern site has no vector of a fixed width, so it can have no direction")
    if site == MODULE:
        raise InputError(
            "a direction is at a site of numbered layers, not at a module's path; use a plain tensor there"
        )


def _as_vector(values: Any, layer: int, site: str) -> Tensor:
    array = as_array(values, f"the vector of layer {layer}")
    if site in HEAD_SITES and array.ndim == 2:
        array = array.flatten()
    if array.ndim != 1 or not array.size:
        raise InputError(f"the vector of layer {layer} has shape {list(array.shape)}, not [width]")
    return torch.tensor(array, dtype=torch.float32)


def _provenance_of_sum(first: Provenance, second: Provenance) -> Provenance:
    """Keep the model of whichever record names one, and all that either direction was learned on."""
    with_model = first if first.fingerprint else second
    return with_model.model_copy(
        update={
            "at": first.at if first.at == second.at else None,
            "method": "sum",
            "tasks": sorted({*first.tasks, *second.tasks}),
            "prefixes": sorted({*first.prefixes, *second.prefixes}),
        }
    )
