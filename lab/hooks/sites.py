"""Where each site lies in a model, and what one token's value there looks like."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

from torch import nn

from lab.errors import InputError
from lab.hooks.edits import Site
from lab.hooks.engine.rows import Point
from lab.hooks.hook_names import is_hook_name, site_of
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.observation import Shape

MODULE = "module"
"""The site of a module's output. Its layer is the module's dotted path."""
MIXED_VALUES = "mixed_values"
"""The attention function's own output. It differs from `head` where a gate follows it."""
INSIDE_ATTENTION = ("query", "key", "value", "pattern", MIXED_VALUES)
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo")
DOWN_PROJECTIONS = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2")


class Tap(NamedTuple):
    side: Literal["input", "output", "stream after", "attention function"]
    """Where the value is, relative to the module."""
    module: nn.Module
    shape: Shape


def find_tap(anatomy: Anatomy, site: str, layer: Any) -> Tap:
    """Locate a site at a layer's number, or raise an error that names what the model lacks."""
    if site == MODULE:
        return _module_tap(anatomy, layer)
    block = anatomy.blocks[layer]
    stream_shape = (anatomy.d_model,)
    match site:
        case "residual" | "attention" | "mlp":
            return Tap("output", anatomy.site(site, layer), stream_shape)
        case "embedding":
            if layer != 0:
                raise InputError(f"the embedding site is what block 0 reads, so its layer is 0 and not {layer}")
            return Tap("input", block, stream_shape)
        case "residual_mid":
            writer = anatomy.observation.attention_writers.get(layer)
            if writer is None:
                raise _lacks(site, layer, "no module reads its input plus its attention's output")
            return Tap("stream after", anatomy.model.get_submodule(writer), stream_shape)
        case "head":
            return _head_tap(anatomy, layer)
        case "neuron":
            return _neuron_tap(anatomy, layer)
    if site not in INSIDE_ATTENTION:
        raise InputError(f"unknown site {site!r}; choose from {', '.join(get_args(Site))}")
    shape = anatomy.observation.attention_shapes.get((site, layer))
    if shape is None:
        raise _lacks(site, layer, "it does not attend through transformers' attention interface in the usual way")
    return Tap("attention function", block, shape)


def resolve(anatomy: Anatomy, layers: Sequence[Any] | None, site: str) -> tuple[str, list[Any]]:
    """Turn the user's layers into one site and its layers. None stands for every layer that has the site."""
    if layers is None:
        present = [layer for layer in range(anatomy.n_layers) if _has(anatomy, site, layer)]
        layers = present or [0]  # If there is none, layer 0 gives the reason.
    paths = [layer for layer in layers if _is_module_path(anatomy, layer)]
    if paths:
        if len(paths) < len(layers) or site != "residual":
            raise InputError(f"{paths[0]} is a module, so it is at another site than the rest; take one at a time")
        return MODULE, list(dict.fromkeys(paths))
    site = site_of(list(layers), site)
    return site, list(dict.fromkeys(anatomy.layer(layer, site) for layer in layers))


def block_of(anatomy: Anatomy, point: Point) -> int:
    """Give the block in which a point lies: -1 before the first one, and `n_layers` after the last."""
    site, layer = point
    if site != MODULE:
        return layer
    if layer.startswith(anatomy.blocks_name + "."):
        return int(layer.removeprefix(anatomy.blocks_name + ".").partition(".")[0])
    return -1 if layer in anatomy.observation.before_blocks else anatomy.n_layers


def _has(anatomy: Anatomy, site: str, layer: int) -> bool:
    with suppress(InputError):
        find_tap(anatomy, site, layer)
        return True
    return False


def _is_module_path(anatomy: Anatomy, layer: Any) -> bool:
    if not isinstance(layer, str) or not layer or is_hook_name(layer):
        return False
    with suppress(AttributeError):
        anatomy.model.get_submodule(layer)
        return True
    return False


def _module_tap(anatomy: Anatomy, path: str) -> Tap:
    module = anatomy.model.get_submodule(path)
    if module is anatomy.model.get_output_embeddings():
        raise InputError(f"{path} gives the logits; read them with model.logits, and change them with lab.ApplyLogits")
    shape = anatomy.observation.output_shapes.get(path)
    if shape is None:
        raise InputError(f"the module {path} does not run once and give a value for each token, so it is no site")
    return Tap("output", module, shape)


def _head_tap(anatomy: Anatomy, layer: int) -> Tap:
    attention = anatomy.sublayer("attention", layer)
    projection = _child(attention, OUTPUT_PROJECTIONS)
    if projection is None or attention is getattr(anatomy.blocks[layer], "linear_attn", None):
        raise _lacks("head", layer, "it has no attention heads with an output projection")
    width = _input_width(anatomy, projection)
    observed = anatomy.observation.attention_shapes.get((MIXED_VALUES, layer))
    n_heads = observed[0] if observed else anatomy.config.num_attention_heads
    return Tap("input", projection, (n_heads, width // n_heads))


def _neuron_tap(anatomy: Anatomy, layer: int) -> Tap:
    mlp = anatomy.sublayer("mlp", layer)
    # OPT's block holds the MLP's projections itself.
    projection = _child(mlp, DOWN_PROJECTIONS) or _child(anatomy.blocks[layer], ("fc2",))
    if projection is None:
        raise _lacks("neuron", layer, "it has no MLP with one down projection, as a mixture of experts does not")
    return Tap("input", projection, (_input_width(anatomy, projection),))


def _child(module: nn.Module | None, names: Sequence[str]) -> nn.Module | None:
    children = dict(module.named_children()) if module is not None else {}
    return next((children[name] for name in names if name in children), None)


def _input_width(anatomy: Anatomy, module: nn.Module) -> int:
    width = anatomy.input_width(module)
    if width is None:
        raise InputError(f"this model's {type(module).__name__} is not a linear layer, so its input is no site")
    return width


def _lacks(site: str, layer: int, reason: str) -> InputError:
    return InputError(f"block {layer} of this model has no {site} site: {reason}")
