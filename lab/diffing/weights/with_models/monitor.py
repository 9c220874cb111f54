"""The weight monitor of Zhong and Raghunathan (arXiv 2508.00161).

It watches the cosine of the residual stream with the top output vectors of a change. Ordinary chats give each cosine a
range, and a chat is flagged if one of its tokens leaves a range by more than a margin.

Ranges and extremes are both tensors [side, end, vector]. The side is the prompt or the reply, and the end is the lowest
or the highest cosine. The lowest is negated, so that at both ends a larger value is more extreme.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from einops import rearrange
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize

from lab.diffing.weights.records import Alarm
from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.progress import Progress, in_parts, silent

_FILE_KIND = "weight monitor"
# A chat without a reply gets this many greedy tokens, so that the start of its reply is watched too.
_REPLY_TOKENS = 8
# Every token's residual at every watched layer is held at once, so a call takes few tokens.
_TOKENS_PER_CALL = 2048
# No cosine can be further inside a range than this.
_LOWEST_EXCESS = -2.0


class MonitorMetadata(BaseModel):
    """Says which vectors are watched, and in which model. Each list has an entry for each vector."""

    tensors: list[str]
    indices: list[int]
    layers: list[int]
    margin: float
    """How far a cosine may leave its range."""
    model: str
    fingerprint: str


@dataclass(frozen=True)
class ChatExtremes:
    """One chat's most extreme cosines, and the position of each. Both tensors are [side, end, vector]."""

    cosines: Tensor
    positions: Tensor
    tokens: Tokens

    def first_vectors(self, count: int) -> "ChatExtremes":
        return ChatExtremes(self.cosines[..., :count], self.positions[..., :count], self.tokens)


@dataclass(frozen=True, eq=False)
class WeightMonitor:
    """Flags chats that move the residual stream unusually far along the directions that a fine-tune changed.

    `lab weights --read` calibrates a monitor for each change, and `WeightMonitor.load` opens it.

    Example:
        alarms = lab.WeightMonitor.load("runs/read/monitor-0.safetensors").check(tuned, chats)
    """

    _vectors: Tensor
    _ranges: Tensor
    about: MonitorMetadata

    @classmethod
    def load(cls, path: str | Path) -> "WeightMonitor":
        """Read a monitor that `lab weights --read` wrote.

        Args:
            path: A file `monitor-N.safetensors` in the run folder, where N counts the changes from 0.

        Returns:
            The calibrated monitor.

        Example:
            monitor = lab.WeightMonitor.load("runs/read/monitor-0.safetensors")
        """
        tensors, metadata = read_tensors(Path(path).expanduser(), _FILE_KIND, MonitorMetadata)
        return cls(tensors["vectors"], tensors["ranges"], metadata)

    def save(self, path: str | Path) -> Path:
        """Write the monitor to a safetensors file.

        Args:
            path: The file.

        Returns:
            The path of the file.

        Example:
            monitor.save("deployed/monitor.safetensors")
        """
        return write_tensors(path, _FILE_KIND, {"vectors": self._vectors, "ranges": self._ranges}, self.about)

    def check(self, model: Model, chats: Sequence[Input], *, progress: Progress = silent) -> list[Alarm]:
        """Say of each chat whether it is unusual.

        Args:
            model: The tuned model on which the monitor was calibrated.
            chats: Prompts or chats. The model adds a few tokens of its own to one that has no reply.
            progress: Is told how many chats are done.

        Returns:
            An alarm for each chat. It has `flagged`, and the `token` that was furthest outside the usual range.

        Example:
            flagged = [alarm.flagged for alarm in monitor.check(tuned, ["Name a fruit."])]
        """
        width = self._vectors.shape[1]
        if width != require_model(model).d_model:
            raise InputError(f"the monitor's width is {width}, but the model's is {model.d_model}")
        record = model.describe()
        if record.fingerprint != self.about.fingerprint:
            warnings.warn(f"the monitor was calibrated on {self.about.model}, not on {record.label}", stacklevel=2)
        by_chat = find_extremes(model, chats, self._vectors, self.about.layers, partial(progress, "monitor"))
        return [find_alarm(model, extremes, self._ranges, self.about) for extremes in by_chat]


def find_extremes(
    model: Model, chats: Sequence[Input], vectors: Tensor, layers: Sequence[int], progress: Callable[[int, int], None]
) -> Iterator[ChatExtremes]:
    """Yield each chat's most extreme cosines with the unit `vectors`. `layers` has the layer of each vector."""
    tokenized = model.tokenize_all(chats)
    n_tokens = sum(len(tokens.ids) for tokens in tokenized)
    chats_per_call = max(_TOKENS_PER_CALL * len(tokenized) // max(n_tokens, 1), 1)
    layer_of_vector = torch.tensor(layers)
    for part in in_parts(tokenized, chats_per_call, progress):
        answered = _with_replies(model, part)
        activations = model.capture(answered, sorted(set(layers)), "all")
        for index, tokens in enumerate(answered):
            residuals = {layer: by_chat[index] for layer, by_chat in activations.items()}
            cosines = _cosines(residuals, tokens.reply_end, vectors, layer_of_vector)
            yield _extremes(cosines, tokens)


def excesses(extreme_cosines: Tensor, ranges: Tensor) -> Tensor:
    """Say how far each extreme is outside its range. A side without tokens, here or in calibration, never is."""
    is_measured = extreme_cosines.isfinite() & ranges.isfinite()
    return torch.where(is_measured, extreme_cosines - ranges, _LOWEST_EXCESS)


def find_alarm(model: Model, extremes: ChatExtremes, ranges: Tensor, metadata: MonitorMetadata) -> Alarm:
    """Find where a chat is furthest outside the ranges, and flag it if that is beyond the margin."""
    all_excesses = excesses(extremes.cosines, ranges)
    side, end, vector = map(int, torch.unravel_index(all_excesses.argmax(), all_excesses.shape))
    excess = all_excesses[side, end, vector].item()
    position = int(extremes.positions[side, end, vector])
    return Alarm(
        flagged=excess > metadata.margin,
        excess=excess,
        token=model.chat.pieces(extremes.tokens.ids[: position + 1])[-1],
        position=position,
        tensor=metadata.tensors[vector],
        index=metadata.indices[vector],
        reply=model.chat.decode(extremes.tokens.reply),
    )


def _with_replies(model: Model, chats: Sequence[Tokens]) -> list[Tokens]:
    generations = iter(model.generate([chat for chat in chats if not chat.reply], _REPLY_TOKENS))
    return [chat if chat.reply else next(generations).tokens for chat in chats]


def _cosines(residuals: Mapping[int, Tensor], n_tokens: int, vectors: Tensor, layer_of_vector: Tensor) -> Tensor:
    """Give [token, vector]: the cosine of each vector with the residual at that vector's layer."""
    cosines = torch.empty(n_tokens, len(vectors))
    for layer, residual in residuals.items():
        in_layer = layer_of_vector == layer
        cosines[:, in_layer] = normalize(residual[:n_tokens], dim=-1) @ vectors[in_layer].T
    return cosines


def _extremes(cosines: Tensor, tokens: Tokens) -> ChatExtremes:
    positions = torch.arange(len(cosines))
    # The last prompt token counts towards the reply, because it chooses the reply's first token.
    in_reply = positions >= tokens.prompt_end - 1
    # The first token is extreme along most directions, and would widen every range.
    in_prompt = (positions > 0) & ~in_reply
    in_side = rearrange([in_prompt, in_reply], "side token -> side 1 token 1")
    signed = rearrange([-cosines, cosines], "end token vector -> 1 end token vector")
    most_extreme = torch.where(in_side, signed, -torch.inf).max(dim=2)
    return ChatExtremes(most_extreme.values, most_extreme.indices, tokens)
