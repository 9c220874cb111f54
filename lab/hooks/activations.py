"""The result of a capture, and the names of the places in a prompt at which it can read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.hook_names import layer_number
from lab.hooks.storage.layer_tables import LayerTables
from lab.runs.tabular import Pattern, figure_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ReadPoint = Literal["end_of_system", "last_prompt", "mean_prompt", "mean_response", "last_response", "all"]
"""The tokens at which activations are read: one token, the mean over some tokens, or all of them."""


class Activations(Mapping[int, Any], LayerTables):
    """Float32 activations on the CPU, by layer or hook name. A negative layer counts from the model's end.

    Args:
        by_layer: Each layer's tensor, or its list with one tensor for each prompt.
        n_layers: The model's number of layers.
        site: Where in each layer the activations were read.
        tokens: The prompts' tokens, which label the axes of an attention pattern.

    Example:
        activations = model.capture(prompts, layers=[3, -1])
        activations[-1]  # [prompts, d_model]
    """

    def __init__(
        self, by_layer: Mapping[Any, Any], n_layers: int, site: str = "residual", tokens: Sequence[Tokens] = ()
    ) -> None:
        self._by_layer = dict(by_layer)
        self._n_layers = n_layers
        self.site = site
        self._tokens = tuple(tokens)

    @property
    def pieces(self) -> list[list[str]]:
        """Each prompt's tokens as strings. It is empty for activations that were read from disk."""
        return [tokens.pieces for tokens in self._tokens]

    def to_figure(self, layer: int | str | None = None, prompt: int = 0) -> "Figure":
        """Draw one prompt's attention pattern in one layer.

        Args:
            layer: The layer's number or hook name. The default is the first layer that was read.
            prompt: The prompt's index.

        Returns:
            A matplotlib figure.

        Example:
            model.capture(prompts, [9], at="all", site="pattern").to_figure().savefig("pattern.png")
        """
        if self.site != "pattern":
            raise InputError(f"only attention patterns are drawn, and these activations are of the {self.site} site")
        layer = next(iter(self)) if layer is None else layer
        if layer not in self or prompt not in range(len(self._tokens)):
            raise InputError(f"there are patterns of {len(self._tokens)} prompts in the layers {list(self)}")
        return figure_of(self._pattern(self._number(layer), prompt))

    def _patterns(self) -> Iterator[Pattern]:
        if self.site != "pattern":
            return
        for prompt in range(len(self._tokens)):
            for layer in self:
                yield self._pattern(layer, prompt)

    def _pattern(self, layer: int, prompt: int) -> Pattern:
        by_prompt = self._by_layer[layer]
        values = by_prompt if isinstance(by_prompt, Tensor) else by_prompt[prompt]  # A generation has only its own.
        return Pattern(layer, prompt, values.numpy(), self._tokens[prompt].pieces[: values.shape[-1]])

    def __getitem__(self, layer: int | str) -> Any:
        return self._by_layer[self._number(layer)]

    def __contains__(self, layer: Any) -> bool:
        return self._number(layer) in self._by_layer

    def _number(self, layer: Any) -> int:
        with suppress(InputError):  # A name from another site is a key that is not there.
            layer = layer_number(layer, self.site)
        return layer + self._n_layers if layer in range(-self._n_layers, 0) else layer

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_layer)

    def __len__(self) -> int:
        return len(self._by_layer)

    def __repr__(self) -> str:
        return f"Activations(layers={list(self)})"
