"""The features of a sparse autoencoder (SAE) from the sae-lens library.

An SAE expects the activations on which it was trained. Many were trained on TransformerLens, which can rewrite a
model's weights on loading, so `SAE` applies the same changes to the activations of the stock model.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from einops import repeat
from safetensors import SafetensorError
from torch import Tensor

from lab.errors import InputError, first_line, import_extra
from lab.hooks.activations import Activations
from lab.hooks.chat.inputs import Input
from lab.hooks.checks import whole
from lab.hooks.direction import Direction, joined_heads
from lab.hooks.edits import Ablate
from lab.hooks.hook_names import is_hook_name, named_point
from lab.hooks.model import Model, require_model
from lab.hooks.sites import HEAD_SITES, STREAM_SITES
from lab.hooks.storage.direction_files import Provenance
from lab.stats.arrays import as_array


class Feature(NamedTuple):
    number: int
    value: float
    """The feature's activation, or its cosine with a direction."""


class _Processing(NamedTuple):
    """How to get from a stock model's activations to those on which the SAE was trained."""

    offset: Tensor | float
    """What is subtracted from each activation."""
    subtracts_mean: bool
    """Whether each activation then loses the mean of its entries."""


class SAE:
    """Wraps a sparse autoencoder of sae-lens. Its `site` and `layer` come from its hook name.

    Args:
        sae: A folder that sae-lens saved, or an SAE that it has loaded.

    Example:
        sae = lab.SAE("my_sae")
        strongest = sae.features(model, prompts, top=5)
    """

    def __init__(self, sae: Any) -> None:
        self.sae = _load(Path(sae).expanduser()) if isinstance(sae, str | Path) else sae
        if not hasattr(self.sae, "W_dec"):
            raise InputError(f"expected a folder or an SAE of sae-lens, not a {type(sae).__name__}")
        metadata = self.sae.cfg.metadata
        if metadata.hook_name_out:
            raise InputError("this is a transcoder, which reads one site and writes another; only SAEs are supported")
        if not is_hook_name(metadata.hook_name or "") or named_point(metadata.hook_name).site == "pattern":
            raise InputError(
                f"this SAE's site, {metadata.hook_name}, is not one of the sites with a vector for each token"
            )
        self.site, self.layer = named_point(metadata.hook_name)
        self.n_features, self.width = self.sae.W_dec.shape
        # An SAE at a site with heads may have been trained on one head alone.
        self._head: int | None = metadata.hook_head_index if self.site in HEAD_SITES else None

        # These are the options with which TransformerLens loaded the model for the SAE's training.
        # center_writing_weights gives each residual vector a mean of 0. fold_value_biases moves each head's value
        # bias into the attention's output bias.
        load_options = metadata.model_from_pretrained_kwargs or {}
        self._stream_is_centred = self.site in STREAM_SITES and bool(load_options.get("center_writing_weights"))
        self._value_bias_is_folded = self.site in ("head", "value") and bool(load_options.get("fold_value_biases"))
        if self.site in HEAD_SITES and load_options.get("refactor_factored_attn_matrices"):
            raise InputError(
                "this SAE was trained under refactor_factored_attn_matrices, which changes each head's basis"
            )
        if self._value_bias_is_folded and not load_options.get("fold_ln"):
            raise InputError("this SAE was trained under fold_value_biases without fold_ln, which is not supported")

    def encode(self, activations: Any, model: Model | None = None) -> Tensor:
        """Give the activation of every feature.

        Args:
            activations: A capture at the SAE's site and layer, or values [..., *one token's shape] from one.
            model: Needed for an SAE that was trained under `fold_value_biases` at a head, or under
                `center_writing_weights` on a model with RMS norms.

        Returns:
            A float32 tensor [..., features].

        Example:
            sae.encode(model.capture(prompts, [sae.layer], site=sae.site))
        """
        if isinstance(activations, Activations) and activations.site != self.site:
            raise InputError(f"the activations are of the {activations.site} site, and the SAE's is {self.site}")
        if isinstance(activations, Mapping):
            if self.layer not in activations:
                raise InputError(f"the activations have no layer {self.layer}, which is the SAE's")
            activations = activations[self.layer]
        return self._encoded(activations, self._processing(model))

    def features(self, model: Model, chats: Sequence[Input], top: int = 10) -> list[list[list[Feature]]]:
        """List the strongest active features of each token. Each token is encoded alone, as in the SAE's training.

        Args:
            model: The model that the SAE was trained on.
            chats: The prompts or chats to read.
            top: The most features to list for a token.

        Returns:
            For each chat and each of its tokens, a list of features. Each has a `number` and a `value`.

        Example:
            (tokens,) = sae.features(model, ["The sea is calm."], top=5)
            print(tokens[-1])
        """
        hook_name = self.sae.cfg.metadata.hook_name
        shape = require_model(model).site_shape(self.site, hook_name)
        model_width = math.prod(shape) if self._head is None else shape[-1]
        self._check_width(model_width, "the model's")
        processing = self._processing(model)
        by_chat = []
        for activations in model.capture(chats, [hook_name], "all")[self.layer]:
            by_token = []
            for feature_values in self._encoded(activations, processing):
                by_token.append([feature for feature in _largest(feature_values, top) if feature.value > 0])
            by_chat.append(by_token)
        return by_chat

    def nearest(self, direction: Direction, top: int = 10) -> list[Feature]:
        """List the features whose decoder vectors have the largest cosine with a direction.

        Args:
            direction: A direction at the SAE's site, with a vector for the SAE's layer.
            top: How many features to list.

        Returns:
            The features, nearest first. Each has a `number`, and its cosine as its `value`.

        Example:
            sae.nearest(lab.Direction.load("runs/sea"), top=3)
        """
        self._require_all_heads()
        if not isinstance(direction, Direction) or direction.about.site != self.site:
            raise InputError(f"expected a lab.Direction at the SAE's site, {self.site}")
        self._check_width(direction.width, "the direction's")
        unit_decoder = torch.nn.functional.normalize(self.sae.W_dec.detach().float(), dim=1)
        unit_vector = direction.unit_vector(direction.layer(self.layer))
        cosines = unit_decoder @ unit_vector.to(unit_decoder)
        return _largest(cosines.cpu(), top)

    def direction(self, feature: int) -> Direction:
        """Give a feature's decoder vector as a direction.

        Args:
            feature: The feature's number, counted from 0.

        Returns:
            A direction with one layer. Steering with it at a scale of 4 adds what an activation of 4 would.

        Example:
            model.generate(prompts, edits=[sae.direction(123).steer(scale=4)])
        """
        self._require_all_heads()
        if whole(feature, "feature", least=0) >= self.n_features:
            raise InputError(f"there is no feature {feature}: the SAE has 0 to {self.n_features - 1}")
        provenance = Provenance(site=self.site, method=f"SAE feature {feature}")
        return Direction({self.layer: self.sae.W_dec[feature]}, provenance)

    @torch.no_grad()
    def _encoded(self, activations: Any, processing: _Processing) -> Tensor:
        activations = torch.tensor(as_array(activations, "the activations"))
        vectors = self._as_sae_input(activations) - processing.offset
        if processing.subtracts_mean:
            vectors = vectors - vectors.mean(-1, keepdim=True)
        if getattr(self.sae, "hook_z_reshaping_mode", False):
            vectors = vectors.unsqueeze(-2)  # In this mode, sae-lens joins the last two axes itself.
        return self.sae.encode(vectors.to(self.sae.W_dec)).float().cpu()

    def _as_sae_input(self, vectors: Tensor) -> Tensor:
        """Give [..., width]: all heads end to end, or the one head that the SAE was trained on."""
        if self._head is None:
            vectors = joined_heads(vectors, self.site, self.width)
        elif vectors.ndim > 1 and self._head < vectors.shape[-2]:
            vectors = vectors[..., self._head, :]
        else:
            raise InputError(f"the SAE is of head {self._head}, so it takes activations [..., heads, head size]")
        self._check_width(vectors.shape[-1] if vectors.ndim else 0, "the activations'")
        return vectors

    def _processing(self, model: Model | None) -> _Processing:
        # An RMS norm depends on the stream's mean, so TransformerLens leaves such a model uncentred.
        has_rms_norm = model is not None and require_model(model).has_rms_norm
        return _Processing(self._folded_value_bias(model), self._stream_is_centred and not has_rms_norm)

    def _folded_value_bias(self, model: Model | None) -> Tensor | float:
        """Give what `fold_value_biases` took out of each head: its value vector when the residual stream is 0.

        A head's attention weights sum to 1, so its mixed values lose the same amount as each value.
        """
        if not self._value_bias_is_folded:
            return 0.0
        if model is None:
            raise InputError("this SAE was trained under fold_value_biases, so call encode(activations, model)")
        n_heads = require_model(model).site_shape(self.site, self.layer)[0]
        zero_stream = Ablate(self.layer - 1, site="residual") if self.layer > 0 else Ablate(0, site="embedding")
        dummy_prompt = [0]
        captured = model.capture([dummy_prompt], [self.layer], edits=[zero_stream], site="value")
        biases = captured[self.layer][0]
        # Under grouped-query attention, several heads share one value head.
        biases = repeat(biases, "value_head size -> (value_head group) size", group=n_heads // len(biases))
        return self._as_sae_input(biases)

    def _require_all_heads(self) -> None:
        if self._head is not None:
            raise InputError(
                f"this SAE is of head {self._head} alone, and a direction spans all heads. To steer with a feature, "
                f"use lab.Steer(sae.sae.W_dec[feature], {self.layer}, site={self.site!r}, units=[{self._head}])"
            )

    def _check_width(self, width: int, whose: str) -> None:
        if width != self.width:
            raise InputError(f"{whose} width is {width}, but the SAE's is {self.width}")


def _largest(values: Tensor, top: int) -> list[Feature]:
    count = min(whole(top, "top", least=1), len(values))
    largest = values.topk(count)
    return list(map(Feature, largest.indices.tolist(), largest.values.tolist()))


def _load(folder: Path) -> Any:
    sae_lens = import_extra("sae_lens", "sae")
    try:
        return sae_lens.SAE.load_from_disk(folder)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder} holds no SAE that sae-lens can read: {first_line(error)}") from None
