"""Restricts a backward pass to the residual stream's direct path, which is what direct logit attribution follows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lab.hooks.introspection.anatomy import Anatomy


@contextmanager
def direct_path_only(anatomy: Anatomy) -> Iterator[None]:
    """Stop gradients from flowing out of a sublayer back into the stream, and treat each norm's scale as a constant.

    The forward pass gives the same values as without this.
    """
    in_blocks = set(anatomy.blocks.modules())
    outside_blocks = [module for module in anatomy.model.modules() if module not in in_blocks]
    block_parts = [part for block in anatomy.blocks for part in block.children()]
    with ExitStack() as hooks:
        for module in filter(_is_norm, [*block_parts, *outside_blocks]):
            hooks.enter_context(module.register_forward_hook(_freeze_scale))
        for part in block_parts:
            has_weights = next(part.parameters(), None) is not None
            if has_weights and not _is_norm(part):
                # This goes before our other hooks, because in OPT such an input is itself a site.
                hooks.enter_context(part.register_forward_pre_hook(_detach_input, prepend=True, with_kwargs=True))
        yield


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _detach_input(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (args[0].detach(), *args[1:]), kwargs
    return args, {name: value.detach() if name == "hidden_states" else value for name, value in kwargs.items()}


def _freeze_scale(norm: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Keep a norm's output as it is, but take the scale out of its gradient.

    A norm gives `f(x) / scale(x) + bias`, with f linear. We multiply the first term by `scale(x) / constant`, where
    the constant is the scale's present value. That factor is 1, and it leaves `f(x) / constant + bias`.
    """
    inputs = args[0].to(output.device).float()
    with torch.no_grad():
        zeros_and_ones = torch.arange(2, device=output.device).to(args[0].dtype)[:, None].expand(2, inputs.shape[-1])
        bias, output_for_ones = norm.forward(zeros_and_ones).float()
    # A layer norm takes the mean out, so that it cannot tell a vector of ones from zero.
    subtracts_mean = torch.allclose(bias, output_for_ones, atol=1e-3)
    centred = inputs - inputs.mean(-1, keepdim=True) if subtracts_mean else inputs
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0.0
    scale = (centred.square().mean(-1, keepdim=True) + epsilon).sqrt()
    return (output + (output - bias) * (scale / scale.detach() - 1)).to(output.dtype)
