"""The weight monitor of Zhong and Raghunathan (arXiv 2508.00161): a change's top vectors, watched in the residual."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor

from lab.diffing.weights.records import Alarm
from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model, require_model
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.progress import Progress, in_parts, silent

REPLY_TOKENS = 8
_TOKENS_A_CALL = 2048


class Watch(BaseModel):
    """Which vectors are watched, in which model, and how far a cosine may leave its range."""

    tensors: list[str]
    indices: list[int]
    layers: list[int]
    margin: float
    model: str
    fingerprint: str


@dataclass(frozen=True)
class Extremes:
    """Of one chat, by [prompt and reply, lowest and highest, vector]. A lowest cosine is negated."""

    values: Tensor
    positions: Tensor
    tokens: Tokens


@dataclass(frozen=True, eq=False)
class WeightMonitor:
    """Flags a chat in which a token's cosine with a watched vector leaves the range that ordinary chats gave."""

    _vectors: Tensor
    _ranges: Tensor
    about: Watch

    @classmethod
    def load(cls, path: str | Path) -> "WeightMonitor":
        """From a `monitor-N.safetensors` that `lab weights --read` wrote."""
        tensors, about = read_tensors(Path(path).expanduser(), "weight monitor", Watch)
        return cls(tensors["vectors"], tensors["ranges"], about)

    def save(self, path: str | Path) -> Path:
        return write_tensors(path, "weight monitor", {"vectors": self._vectors, "ranges": self._ranges}, self.about)

    def check(self, model: Model, chats: Sequence[Input], *, progress: Progress = silent) -> list[Alarm]:
        """`model` is the tuned one. It adds a few tokens of its own to a chat that has no reply."""
        if (width := self._vectors.shape[1]) != require_model(model).d_model:
            raise InputError(f"the monitor's width is {width}, but the model's is {model.d_model}")
        if (record := model.describe()).fingerprint != self.about.fingerprint:
            warnings.warn(f"the monitor was calibrated on {self.about.model}, not on {record.label}", stacklevel=2)
        found = extremes(model, chats, self._vectors, self.about.layers, partial(progress, "monitor"))
        return [self._alarm(model, item) for item in found]

    def _alarm(self, model: Model, found: Extremes) -> Alarm:
        count = len(self._vectors)
        beyond = excesses(found.values[..., :count], self._ranges).flatten()
        worst = int(beyond.argmax())
        position = int(found.positions[..., :count].flatten()[worst])
        return Alarm(
            flagged=beyond[worst].item() > self.about.margin,
            excess=beyond[worst].item(),
            token=model.chat.pieces(found.tokens.ids[: position + 1])[-1],
            position=position,
            tensor=self.about.tensors[worst % count],
            index=self.about.indices[worst % count],
            reply=model.chat.decode(found.tokens.reply),
        )


def excesses(values: Tensor, ranges: Tensor) -> Tensor:
    """A side of the chat that has no tokens, here or in calibration, cannot leave a range."""
    return torch.where(values.isfinite() & ranges.isfinite(), values - ranges, -2.0)


def extremes(
    model: Model, chats: Sequence[Input], vectors: Tensor, layers: Sequence[int], tell: Callable[[int, int], None]
) -> Iterator[Extremes]:
    """`layers` has each vector's layer."""
    tokens, of_layer = model.tokenize_all(chats), torch.tensor(layers)
    size = max(_TOKENS_A_CALL * len(tokens) // max(sum(len(item.ids) for item in tokens), 1), 1)
    for part in in_parts(tokens, size, tell):
        own = iter(model.generate([item for item in part if not item.reply], REPLY_TOKENS))
        answered = [item if item.reply else next(own).tokens for item in part]
        residuals = model.capture(answered, sorted(set(layers)), "all")
        for row, item in enumerate(answered):
            cosines = torch.empty(item.reply_end, len(vectors))
            for layer, by_row in residuals.items():
                units = torch.nn.functional.normalize(by_row[row][: item.reply_end], dim=-1)
                cosines[:, of_layer == layer] = units @ vectors[of_layer == layer].T
            # The first token is extreme along most directions, and would widen every range.
            places = torch.arange(item.reply_end)
            sides = torch.stack([(places > 0) & (places < item.prompt_end - 1), places >= item.prompt_end - 1])
            signed = torch.stack([-cosines, cosines]).where(sides[:, None, :, None], -torch.inf)
            yield Extremes(*signed.max(2), item)
