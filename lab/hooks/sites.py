"""Finds where a site lies in a model, and what shape one token's value has there.

A site is a kind of place in a block at which activations can be read or edited, such as the MLP's output.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch import nn

from lab.errors import InputError
from lab.hooks.hook_names import is_hook_name, site_of
from lab.hooks.introspection.anatomy import Anatomy, first_child
from lab.hooks.introspection.observation import Shape

Site = Literal[
    "residual", "attention", "mlp", "embedding", "residual_mid", "head", "query", "key", "value", "pattern", "neuron"
]
"""The sites that a user can name."""
MODULE = "module"
"""The site of any module's output. The module's dotted path takes the place of the layer's number."""
MIXED_VALUES = "mixed_values"
"""The attention function's own output, `pattern @ values`. It differs from `head` where a gate follows it."""

STREAM_SITES = ("residual", "attention", "mlp", "embedding", "residual_mid")
"""The sites whose vectors lie in the space of the residual stream."""
HEAD_SITES = ("head", "query", "key", "value")
"""The sites at which a token has one vector for each head."""
INSIDE_ATTENTION = ("query", "key", "value", "pattern", MIXED_VALUES)
"""The sites that no module hook reaches, because they lie inside the attention function."""

OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "wo")
"""The names that families of models give to the attention's last linear layer."""
DOWN_PROJECTIONS = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2")
"""The names that they give to the MLP's last linear layer."""


class Tap(NamedTuple):
    """Where the engine attaches to a model to reach one site of one layer."""

    side: Literal["input", "output", "stream after", "attention function"]
    """Where the value is, relative to the module. "stream after" is the block's input plus the module's output."""
    module: nn.Module
    shape: Shape
    """The shape of one token's value."""


def find_tap(anatomy: Anatomy, site: str, layer: Any) -> Tap:
    """Locate a site in the layer with this number, or raise an error that names what the model lacks."""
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
                raise _missing_site(site, layer, "no module reads its input plus its attention's output")
            return Tap("stream after", anatomy.model.get_submodule(writer), stream_shape)
        case "head":
            return _head_tap(anatomy, layer)
        case "neuron":
            return _neuron_tap(anatomy, layer)
    if site not in INSIDE_ATTENTION:
        raise InputError(f"unknown site {site!r}; choose from {', '.join(get_args(Site))}")
    shape = anatomy.observation.attention_shapes.get((site, layer))
    if shape is None:
        reason = "it does not attend through transformers' attention interface in the usual way"
        raise _missing_site(site, layer, reason)
    return Tap("attention function", block, shape)


def resolve_layers(anatomy: Anatomy, layers: Sequence[Any] | None, site: str) -> tuple[str, list[Any]]:
    """Turn numbers, hook names or modules' paths into one site and its layers, without repeats.

    None stands for every layer that has the site.
    """
    if layers is None:
        layers = [layer for layer in range(anatomy.n_layers) if _has_site(anatomy, site, layer)]
        if not layers:
            layers = [0]  # Reading it raises the error that says why the site is missing.
    paths = [layer for layer in layers if _is_module_path(anatomy, layer)]
    if paths:
        if len(paths) < len(layers) or site != "residual":
            raise InputError(f"{paths[0]} is a module, so it is at another site than the rest; take one at a time")
        return MODULE, list(dict.fromkeys(paths))
    site = site_of(list(layers), site)
    numbers = [anatomy.layer(layer, site) for layer in layers]
    return site, list(dict.fromkeys(numbers))


def block_of(anatomy: Anatomy, point: tuple[str, Any]) -> int:
    """Return the block in which a (site, layer) pair lies: -1 before the first block, and `n_layers` after the last."""
    site, layer = point
    if site != MODULE:
        return layer
    blocks_prefix = anatomy.blocks_name + "."
    if layer.startswith(blocks_prefix):
        number, _, _ = layer.removeprefix(blocks_prefix).partition(".")
        return int(number)
    return -1 if layer in anatomy.observation.before_blocks else anatomy.n_layers


def _has_site(anatomy: Anatomy, site: str, layer: int) -> bool:
    try:
        find_tap(anatomy, site, layer)
    except InputError:
        return False
    return True


def _is_module_path(anatomy: Anatomy, layer: Any) -> bool:
    if not isinstance(layer, str) or not layer or is_hook_name(layer):
        return False
    try:
        anatomy.model.get_submodule(layer)
    except AttributeError:
        return False
    return True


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
    projection = first_child(attention, OUTPUT_PROJECTIONS)
    if projection is None or attention is getattr(anatomy.blocks[layer], "linear_attn", None):
        raise _missing_site("head", layer, "it has no attention heads with an output projection")
    width = _input_width(anatomy, projection)
    observed_shape = anatomy.observation.attention_shapes.get((MIXED_VALUES, layer))
    n_heads = observed_shape[0] if observed_shape else anatomy.config.num_attention_heads
    return Tap("input", projection, (n_heads, width // n_heads))


def _neuron_tap(anatomy: Anatomy, layer: int) -> Tap:
    projection = first_child(anatomy.sublayer("mlp", layer), DOWN_PROJECTIONS)
    if projection is None:
        # OPT's block holds the MLP's projections itself.
        projection = first_child(anatomy.blocks[layer], ("fc2",))
    if projection is None:
        raise _missing_site("neuron", layer, "it has no MLP with one down projection, as a mixture of experts does not")
    return Tap("input", projection, (_input_width(anatomy, projection),))


def _input_width(anatomy: Anatomy, module: nn.Module) -> int:
    width = anatomy.input_width(module)
    if width is None:
        raise InputError(f"this model's {type(module).__name__} is not a linear layer, so its input is no site")
    return width


def _missing_site(site: str, layer: int, reason: str) -> InputError:
    return InputError(f"block {layer} of this model has no {site} site: {reason}")
