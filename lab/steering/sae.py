"""A sparse autoencoder's features, through sae-lens."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from lab.errors import InputError, first_line, import_extra
from lab.hooks.chat.inputs import Input
from lab.hooks.checks import whole
from lab.hooks.direction import HEAD_SITES, STREAM_SITES, Direction, Provenance, joined_heads
from lab.hooks.edits import Ablate
from lab.hooks.engine.reads import Activations
from lab.hooks.hook_names import is_hook_name, named_point
from lab.hooks.model import Model, require_model
from lab.stats.arrays import as_array


class Feature(NamedTuple):
    number: int
    value: float


class _Processing(NamedTuple):
    """How to get from a stock model's activations to those on which the SAE was trained."""

    offset: Tensor | float
    centres: bool


class SAE:
    """An SAE of sae-lens, at the site and layer that its hook name gives.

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
        about = self.sae.cfg.metadata
        if about.hook_name_out:
            raise InputError("this is a transcoder, which reads one site and writes another; only SAEs are supported")
        if not is_hook_name(about.hook_name or "") or named_point(about.hook_name)[0] == "pattern":
            raise InputError(
                f"this SAE's site, {about.hook_name}, is not one of the sites with a vector for each token"
            )
        self.site, self.layer = named_point(about.hook_name)
        self.n_features, self.width = self.sae.W_dec.shape
        self._head: int | None = about.hook_head_index if self.site in HEAD_SITES else None

        # TransformerLens can rewrite a model's weights, and an SAE expects the activations that it was trained on.
        processing = about.model_from_pretrained_kwargs or {}
        self._asks_for_centring = self.site in STREAM_SITES and bool(processing.get("center_writing_weights"))
        self._lacks_value_bias = self.site in ("head", "value") and bool(processing.get("fold_value_biases"))
        if self.site in HEAD_SITES and processing.get("refactor_factored_attn_matrices"):
            raise InputError(
                "this SAE was trained under refactor_factored_attn_matrices, which changes each head's basis"
            )
        if self._lacks_value_bias and not processing.get("fold_ln"):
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
        if isinstance(activations, Mapping) and self.layer not in activations:
            raise InputError(f"the activations have no layer {self.layer}, which is the SAE's")
        values = activations[self.layer] if isinstance(activations, Mapping) else activations
        return self._encoded(values, self._processing(model))

    def features(self, model: Model, chats: Sequence[Input], top: int = 10) -> list[list[list[Feature]]]:
        """List the strongest active features of each token of each chat. Tokens are encoded alone, as in training."""
        hook_name = self.sae.cfg.metadata.hook_name
        shape = require_model(model).site_shape(self.site, hook_name)
        self._check_width(math.prod(shape) if self._head is None else shape[-1], "the model's")
        processing = self._processing(model)
        by_chat = []
        for activations in model.capture(chats, [hook_name], "all")[self.layer]:
            strongest = [_largest(token, top) for token in self._encoded(activations, processing)]
            by_chat.append([[feature for feature in token if feature.value > 0] for token in strongest])
        return by_chat

    def nearest(self, direction: Direction, top: int = 10) -> list[Feature]:
        """List the features whose decoder vectors have the largest cosine with the direction at the SAE's layer."""
        self._require_all_heads()
        if not isinstance(direction, Direction) or direction.about.site != self.site:
            raise InputError(f"expected a lab.Direction at the SAE's site, {self.site}")
        self._check_width(direction.width, "the direction's")
        decoder = torch.nn.functional.normalize(self.sae.W_dec.detach().float(), dim=1)
        return _largest((decoder @ direction.unit_vector(direction.layer(self.layer)).to(decoder)).cpu(), top)

    def direction(self, feature: int) -> Direction:
        """Give the feature's decoder vector, so `.steer(scale=4)` adds what an activation of 4 would."""
        self._require_all_heads()
        if whole(feature, "feature", least=0) >= self.n_features:
            raise InputError(f"there is no feature {feature}: the SAE has 0 to {self.n_features - 1}")
        about = Provenance(site=self.site, method=f"SAE feature {feature}")
        return Direction({self.layer: self.sae.W_dec[feature]}, about)

    @torch.no_grad()
    def _encoded(self, values: Any, processing: _Processing) -> Tensor:
        rows = self._own_part(torch.tensor(as_array(values, "the activations"))) - processing.offset
        if processing.centres:
            rows = rows - rows.mean(-1, keepdim=True)
        if getattr(self.sae, "hook_z_reshaping_mode", False):
            rows = rows.unsqueeze(-2)  # In this mode, sae-lens joins the last two axes itself.
        return self.sae.encode(rows.to(self.sae.W_dec)).float().cpu()

    def _own_part(self, rows: Tensor) -> Tensor:
        """Give [..., width]: all heads end to end, or the one head that the SAE was trained on."""
        if self._head is None:
            rows = joined_heads(rows, self.site, self.width)
        elif rows.ndim > 1 and self._head < rows.shape[-2]:
            rows = rows[..., self._head, :]
        else:
            raise InputError(f"the SAE is of head {self._head}, so it takes activations [..., heads, head size]")
        self._check_width(rows.shape[-1] if rows.ndim else 0, "the activations'")
        return rows

    def _processing(self, model: Model | None) -> _Processing:
        # An RMS norm depends on the stream's mean, so TransformerLens leaves such a model uncentred.
        has_rms_norm = model is not None and require_model(model).has_rms_norm
        return _Processing(self._offset(model), self._asks_for_centring and not has_rms_norm)

    def _offset(self, model: Model | None) -> Tensor | float:
        """Give what `fold_value_biases` took out of each head: its value for a stream of zeros.

        A head's attention weights sum to 1, so its mixed values lose the same amount as each value.
        """
        if not self._lacks_value_bias:
            return 0.0
        if model is None:
            raise InputError("this SAE was trained under fold_value_biases, so call encode(activations, model)")
        n_heads = require_model(model).site_shape(self.site, self.layer)[0]
        zeros = Ablate(self.layer - 1, site="residual") if self.layer else Ablate(0, site="embedding")
        biases = model.capture([[0]], [self.layer], edits=[zeros], site="value")[self.layer][0]
        return self._own_part(biases.repeat_interleave(n_heads // len(biases), dim=0))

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
    found = values.topk(min(whole(top, "top", least=1), len(values)))
    return list(map(Feature, found.indices.tolist(), found.values.tolist()))


def _load(folder: Path) -> Any:
    sae_lens = import_extra("sae_lens", "sae")
    try:
        return sae_lens.SAE.load_from_disk(folder)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder} holds no SAE that sae-lens can read: {first_line(error)}") from None
