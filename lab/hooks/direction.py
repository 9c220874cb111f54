"""A direction as a value: a vector for each of some layers, and a record of what made it."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from lab.errors import InputError, name_invalid_fields, validated
from lab.hooks.chat.ab_answers import TokenizedQuestion, sides_of, tokenize_questions
from lab.hooks.checks import finite, whole
from lab.hooks.edits import Clamp, Positions, ProjectOut, Site, Steer
from lab.hooks.engine.reads import Activations, ReadPoint
from lab.hooks.hook_names import layer_number, site_of
from lab.hooks.orthogonalization import project_out_everywhere
from lab.hooks.sites import MODULE
from lab.hooks.storage.control_vectors import read_control_vector, write_control_vector
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, check_suffix, write_file
from lab.runs.manifest import ModelRecord, content_hash
from lab.stats.arrays import as_array

if TYPE_CHECKING:
    from lab.hooks.model import Model

STREAM_SITES = ("residual", "attention", "mlp", "embedding", "residual_mid")
"""The sites whose vectors lie in the space of the residual stream."""
HEAD_SITES = ("head", "query", "key", "value")
"""A direction at one of these holds the heads' vectors end to end."""


class Provenance(BaseModel):
    model: str | None = None
    fingerprint: str | None = None
    n_layers: int | None = None
    at: ReadPoint | None = None
    site: Site = "residual"
    method: str = "given"
    tasks: list[str] = []
    prefixes: list[str] = []
    """Of a risk direction, or one from A/B questions: what it was learned on, and so may not be evaluated on."""

    @classmethod
    def of(cls, record: ModelRecord | None, **fields: Any) -> "Provenance":
        named = record and {"model": record.label, "fingerprint": record.fingerprint, "n_layers": record.n_layers}
        return validated(cls, (named or {}) | fields)


class Direction(Activations):
    """`direction[layer]` is a float32 vector. Directions add, subtract, negate and scale, and never change."""

    __array_ufunc__ = None  # So that a NumPy number times a direction is a direction.

    def __init__(
        self,
        vectors: Mapping[Any, Any],
        model: "Model | Provenance | None" = None,
        *,
        at: ReadPoint | None = None,
        site: Site = "residual",
        method: str = "given",
    ) -> None:
        """With `model`, the vectors are checked against it, and using them on another one gives a warning."""
        if not isinstance(vectors, Mapping) or not vectors:
            raise InputError("a direction takes a vector for each of one or more layers, such as {12: vector}")
        wrapped = None if isinstance(model, Provenance) else model
        place = site_of(list(vectors), model.site if isinstance(model, Provenance) else site)
        _check_has_vectors(place)
        by_layer = {}
        for name, values in vectors.items():
            layer = wrapped._anatomy.layer(name, place) if wrapped else layer_number(name, place)
            by_layer[whole(layer, "layer", least=0)] = _as_vector(values, layer, place)
        if len({len(vector) for vector in by_layer.values()}) > 1:
            raise InputError("a direction's vectors must all have the same width")
        if not isinstance(model, Provenance):
            model = Provenance.of(model.describe() if model else None, at=at, site=place, method=method)
        super().__init__(dict(sorted(by_layer.items())), model.n_layers or 0, place)
        self.about = model
        self.width = len(next(iter(by_layer.values())))
        if wrapped:
            self.check(wrapped)

    @classmethod
    def between(
        cls,
        model: "Model",
        positive: Any,
        negative: Any,
        layers: Any = None,
        at: ReadPoint = "last_prompt",
        site: Site = "residual",
    ) -> "Direction":
        """The mean activation of the positive prompts less that of the negative ones."""
        check_sides(positive, negative, at)
        return cls.from_activations(
            model, model.capture([*positive, *negative], layers, at, site=site), len(positive), at
        )

    @classmethod
    def from_ab(cls, model: "Model", questions: Any, layers: Any = None, site: Site = "residual") -> "Direction":
        """Make a direction by contrastive activation addition (Panickssery et al., arXiv 2312.06681).

        Args:
            model: The model to read.
            questions: What `lab.read_ab_questions` gives, or the records of such a file.
            layers: The layers to keep. The default is all of them.
            site: Where in each layer to read.

        Returns:
            The mean activation at the letter of the matching answer, less that at the other answer's letter.

        Example:
            direction = lab.Direction.from_ab(model, lab.read_ab_questions("generate_dataset.json"))
        """
        return cls.from_answer_tokens(model, tokenize_questions(model, questions).values, layers, site)

    @classmethod
    def from_answer_tokens(
        cls,
        model: "Model",
        questions: Sequence[TokenizedQuestion],
        layers: Any,
        site: Site,
        progress: Progress = silent,
        out: Path | None = None,
    ) -> "Direction":
        matching, not_matching = sides_of(questions)
        rows = [*matching, *not_matching]
        acts = model.capture(rows, layers, "last_response", site=site, out=out, progress=progress)
        means = cls.from_activations(model, acts, len(matching), "last_response")
        seen = sorted({question.name for question in questions})
        about = means.about.model_copy(update={"method": "contrastive activation addition", "prefixes": seen})
        return cls(means, about)

    @classmethod
    def from_activations(cls, model: "Model", acts: Activations, positives: int, at: ReadPoint) -> "Direction":
        _check_has_vectors(acts.site)
        means = {layer: rows[:positives].mean(0) - rows[positives:].mean(0) for layer, rows in acts.items()}
        if all(means[layer].norm() <= 1e-5 * acts[layer][0].norm() for layer in means):
            raise InputError(f"both sides have the same mean at {at}, so there is no direction between them")
        return cls(means, model, at=at, site=cast(Site, acts.site), method="difference of means")

    def __getitem__(self, layer: int | str) -> Tensor:
        return super().__getitem__(layer).clone()

    def __repr__(self) -> str:
        return f"Direction(layers={list(self)}, width {self.width}, {self.about.method}, of {self.about.model})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Direction) and (self.about, self.content_hash()) == (other.about, other.content_hash())

    def __add__(self, other: "Direction") -> "Direction":
        """A layer that only one of the two has counts as zero in the other."""
        if not isinstance(other, Direction):
            return NotImplemented
        if (self.width, self.about.site) != (other.width, other.about.site):
            mine, theirs = (f"{side.about.site} direction of width {side.width}" for side in (self, other))
            raise InputError(f"a {mine} cannot be combined with a {theirs}")
        self._warn_unless_of(other.about.fingerprint, other.about.model)
        at = self.about.at if self.about.at == other.about.at else None
        seen = {n: sorted({*getattr(self.about, n), *getattr(other.about, n)}) for n in ("tasks", "prefixes")}
        about = (self if self.about.fingerprint else other).about.model_copy(update={"at": at, "method": "sum"} | seen)
        return Direction({layer: self.get(layer, 0) + other.get(layer, 0) for layer in {*self, *other}}, about)

    def __sub__(self, other: "Direction") -> "Direction":
        return self + -other

    def __mul__(self, factor: float) -> "Direction":
        return Direction({layer: vector * finite(factor, "a factor") for layer, vector in self.items()}, self.about)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Direction":
        return self * (1 / divisor)

    def __neg__(self) -> "Direction":
        return self * -1

    def only(self, layers: Iterable[int]) -> "Direction":
        return Direction({layer: self[layer] for layer in map(self.layer, layers)}, self.about)

    def unit(self) -> "Direction":
        return Direction({layer: self.unit_vector(layer) for layer in self}, self.about)

    def project(self, activations: Any, layer: int | str | None = None) -> Tensor:
        """The component of activations [..., width], or of a capture, along the layer's unit vector."""
        layer = self.layer(layer)
        if isinstance(activations, Mapping) and layer not in activations:
            raise InputError(f"the activations have no layer {layer}")
        rows = as_array(activations[layer] if isinstance(activations, Mapping) else activations, "the activations")
        rows = joined_heads(rows, self.about.site, self.width)
        if rows.shape[-1:] != (self.width,):
            raise InputError(
                f"the activations have shape {list(rows.shape)}, but the direction's width is {self.width}"
            )
        return torch.from_numpy(rows).float() @ self.unit_vector(layer)

    def steer(self, layer: int | str | None = None, scale: float = 1.0, positions: Positions = "all") -> Steer:
        return Steer(self, self.layer(layer), scale, positions, self.about.site)

    def project_out(self, layer: int | str | None = None, positions: Positions = "all") -> ProjectOut:
        return ProjectOut(self, self.layer(layer), positions, self.about.site)

    def project_out_everywhere(self, model: "Model", layer: int | str | None = None) -> list[ProjectOut]:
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
        return project_out_everywhere(model, self.unit_vector(self.layer(layer)))

    def clamp(self, layer: int | str | None = None, value: float = 0.0, positions: Positions = "all") -> Clamp:
        return Clamp(self, self.layer(layer), value, positions, self.about.site)

    def layer(self, layer: int | str | None = None) -> int:
        """That layer's number from 0, if the direction has it. None stands for its only one."""
        if layer is None and len(self) == 1:
            return next(iter(self))
        if layer is None or layer not in self:
            lack = "name a layer" if layer is None else f"there is no vector for layer {layer}"
            raise InputError(f"{lack}: the direction has layers {', '.join(map(str, self))}")
        return self._number(layer)

    def default_layer(self, layer: int | str | None = None) -> int:
        """As `layer`, but None stands for the one nearest two thirds of the model's depth."""
        aim = 2 / 3 * (self.about.n_layers or max(self) + 1) - 1
        return self.layer(min(self, key=lambda own: abs(own - aim)) if layer is None else layer)

    def check(self, model: "Model") -> None:
        """Refuse a model that the vectors do not fit, and warn of any but their own."""
        site = self.about.site
        if site in STREAM_SITES and self.width != model.d_model:
            raise InputError(f"the direction's width is {self.width}, but the model's is {model.d_model}")
        model._anatomy.layer(max(self))
        for layer in () if site in STREAM_SITES else self:
            width = math.prod(model.site_shape(site, layer))
            if self.width != width:
                raise InputError(
                    f"the direction's width is {self.width}, but the model's is {width} at the {site} site"
                )
        if not self.about.fingerprint and self.about.n_layers not in (None, model.n_layers):
            raise InputError(
                f"the direction is for {self.about.n_layers} layers, but the model has {model.n_layers}. "
                "A .pt file has one more row than that, for the embeddings"
            )
        if self.about.fingerprint:
            record = model.describe()
            self._warn_unless_of(record.fingerprint, record.label)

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
        check_suffix(path, ".safetensors", ".pt", ".gguf")
        suffix = Path(path).suffix.lower()
        if suffix == ".gguf":
            if self.about.site != "residual":
                raise InputError(f"llama.cpp steers the residual stream, and this direction is at {self.about.site}")
            return write_control_vector(path, self, self.about.model_dump_json())
        if suffix == ".pt":
            if list(self) != list(range(self.about.n_layers or len(self))) or self.about.site != "residual":
                raise InputError("the .pt layout needs a vector of the residual stream for every layer")
            content = io.BytesIO()
            torch.save(torch.stack([torch.zeros(self.width), *self.values()]), content)
            return write_file(path, content.getvalue())
        return write_tensors(path, "direction", {f"layer.{n}": vector for n, vector in self.items()}, self.about)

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
        file = file / DIRECTION if file.is_dir() else file
        suffix = file.suffix.lower() if file.is_file() else None
        if suffix == ".gguf":
            vectors, about = _read_gguf(file)
        elif suffix == ".pt":
            rows = _read_pt(file)[1:]
            vectors = dict(enumerate(rows))
            about = Provenance(n_layers=len(rows), method=f"imported from {file.name}")
        else:
            tensors, about = read_tensors(file, "direction", Provenance)
            vectors = {int(name[6:]): t for name, t in tensors.items() if re.fullmatch(r"layer\.\d{1,6}", name)}
        try:
            return cls(vectors, about)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None

    def unit_vector(self, layer: int) -> Tensor:
        if not self[layer].any():
            raise InputError(f"the vector of layer {layer} is zero, so it has no direction")
        return self[layer] / self[layer].norm()

    def content_hash(self) -> str:
        return content_hash([self.about.site, {layer: vector.tolist() for layer, vector in self.items()}])

    def _warn_unless_of(self, fingerprint: str | None, name: str | None) -> None:
        if fingerprint and self.about.fingerprint not in (None, fingerprint):
            warnings.warn(f"the direction was made on {self.about.model}, whose weights are not {name}'s", stacklevel=3)


def require_direction(direction: Any, model: "Model") -> Direction:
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


def check_sides(positive: Any, negative: Any, at: str) -> None:
    if at == "all" or any(isinstance(side, str) or not len(side) for side in (positive, negative)):
        raise InputError("a difference of means takes two lists of prompts, and a read point that pools their tokens")


def joined_heads(values: Any, site: str, width: int) -> Any:
    """Turn [..., heads, head size] into [..., width]. Values that are flat already come back as they are."""
    is_split = site in HEAD_SITES and values.ndim > 1 and values.shape[-2] * values.shape[-1] == width
    return values.reshape(*values.shape[:-2], width) if is_split and values.shape[-1] != width else values


def _check_has_vectors(site: str) -> None:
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


def _read_gguf(file: Path) -> tuple[dict[int, Tensor], Provenance]:
    try:
        vectors, record = read_control_vector(file)
        about = Provenance.model_validate_json(record) if record else Provenance(method=f"imported from {file.name}")
    except ValidationError as error:
        raise InputError(f"{file} cannot be read: {name_invalid_fields(error)}") from None
    except InputError as error:
        raise InputError(f"{file} cannot be read: {error}") from None
    return dict(vectors), about


def _read_pt(file: Path) -> Tensor:
    try:
        rows = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{file} cannot be read: it is damaged, or holds more than tensors") from None
    if not isinstance(rows, Tensor) or rows.ndim != 2 or len(rows) < 2:
        found = f"shape {list(rows.shape)}" if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
        raise InputError(f"{file} must hold one tensor [layers + 1, width], and has {found}")
    return rows
