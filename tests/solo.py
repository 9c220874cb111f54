"""The reference: one row alone on the stock model, with plain hooks, eager attention and no cache."""

import copy
from contextlib import ExitStack

import torch
from peft import PeftModel

import lab
from lab.hooks import noise
from lab.hooks.introspection.anatomy import Anatomy
from tests.tiny import STOP


def blocks(hf):
    return next(m for name, m in hf.named_modules() if name.split(".")[-1] in ("layers", "h"))


def site_module(hf, site, layer):
    block = blocks(hf)[layer]
    names = {"attention": ("self_attn", "attn", "attention"), "mlp": ("mlp", "feed_forward", "fc2")}
    return block if site == "residual" else next(getattr(block, n) for n in names[site] if hasattr(block, n))


def with_weights(hf, edits):
    """A copy whose weights hold the weight edits: noise added densely, adapters merged by PEFT."""
    for edit in edits:
        if isinstance(edit, lab.WeightNoise):
            hf = copy.deepcopy(hf)
            anatomy = Anatomy(hf)
            shapes = noise.weight_shapes(anatomy.projections, anatomy.fused_experts)
            for name, (down, up) in noise.random_factors(shapes, edit.sigma, edit.seed, edit.rank).items():
                change = up if down is None else down @ up
                if change.ndim == 3:
                    hf.get_parameter(name).data += change
                else:
                    module = hf.get_submodule(name)
                    module.weight.data += change.T if isinstance(module, torch.nn.Linear) else change
        elif isinstance(edit, lab.Adapter):
            adapted = PeftModel.from_pretrained(copy.deepcopy(hf), edit.folder)
            for module in adapted.modules():
                if hasattr(module, "scale_layer"):
                    module.scale_layer(edit.scale)
            hf = adapted.merge_and_unload()
    return hf


def _edited(edit, hidden, prompt_length):
    index = torch.arange(len(hidden))
    named = {"all": index, "prompt": index[:prompt_length], "response": index[prompt_length - 1 :]}
    if isinstance(edit.positions, str):
        at = named[edit.positions]
    else:
        at = [p + prompt_length if p < 0 else p for p in edit.positions]
    hidden = hidden.clone()
    if isinstance(edit, lab.Steer):
        hidden[at] += edit.scale * edit.vector
    elif isinstance(edit, lab.ActivationNoise):
        hidden[at] += noise.random_vector(edit.seed, edit.layer, hidden.shape[-1], edit.alpha * edit.norm)
    elif isinstance(edit, lab.ProjectOut | lab.Clamp):
        unit = edit.vector / edit.vector.norm()
        hidden[at] += torch.outer(getattr(edit, "value", 0) - hidden[at] @ unit, unit)
    elif isinstance(edit, lab.Patch):
        hidden[at] = edit.values
    else:
        hidden[at] = edit.function(hidden[at])
    return hidden


@torch.no_grad()
def forward(hf, ids, edits=(), prompt_length=None, site="residual"):
    """The logits, and every layer's activations."""
    hf, seen = with_weights(hf, edits), {}

    def editor(edit):
        def hook(_module, _args, output):
            hidden = output[0] if isinstance(output, tuple) else output
            hidden = _edited(edit, hidden.reshape(len(ids), -1), prompt_length or len(ids)).view_as(hidden)
            return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

        return hook

    def reader(layer):
        def hook(_module, _args, output):
            seen[layer] = (output[0] if isinstance(output, tuple) else output).reshape(len(ids), -1).clone()

        return hook

    with ExitStack() as hooks:
        for edit in edits:
            if hasattr(edit, "layer"):
                module = site_module(hf, getattr(edit, "site", "residual"), edit.layer)
                hooks.enter_context(module.register_forward_hook(editor(edit)))
        for layer in range(len(blocks(hf))):
            hooks.enter_context(site_module(hf, site, layer).register_forward_hook(reader(layer)))
        return hf(torch.tensor([ids]), use_cache=False).logits[0], seen


def greedy(hf, ids, steps, edits=(), stop=STOP):
    hf, reply = with_weights(hf, edits), []
    edits = [edit for edit in edits if hasattr(edit, "layer")]
    for _ in range(steps):
        token = int(forward(hf, [*ids, *reply], edits, len(ids))[0][-1].argmax())
        if token == stop:
            break
        reply.append(token)
    return reply


def assert_close(actual, expected):
    """Equal up to float32 rounding, which grows with the size of the values."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-5 * max(1.0, float(expected.abs().max())))
