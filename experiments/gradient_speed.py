"""How much faster is `lab.gradients` than one backward pass for each example, and does its memory stay flat?

Run: python -m experiments.gradient_speed [MODEL]
"""

import copy
import sys
import tempfile
import time
from functools import partial
from statistics import median

import psutil
import torch
from peft import LoraConfig, get_peft_model

import lab
from lab.data.bundled import general_prompts
from lab.hooks.chat.tokens import Tokens
from lab.training.checkpoints import LoraCheckpoint
from lab.training.examples import with_end_of_turn

# The median of three timings ignores one slow outlier.
REPEATS = 3


class PeftLoop:
    """The baseline: the checkpoint's LoRA under PEFT, with one backward pass for each example."""

    def __init__(self, model: lab.Model, checkpoint: LoraCheckpoint) -> None:
        config = LoraConfig(r=8, lora_alpha=16, target_modules=sorted({name for name, _ in checkpoint.weights}))
        self.peft = get_peft_model(copy.deepcopy(model.hf_model), config).eval()
        self.sides = [side for _, side in checkpoint.weights]
        self.factors = []
        for (name, side), weight in checkpoint.weights.items():
            factor = self.peft.get_parameter(f"base_model.model.{name}.lora_{side}.default.weight")
            factor.data = transposed_if_b(weight, side).contiguous()
            self.factors.append(factor)

    def __call__(self, examples: list[Tokens]) -> list[tuple[torch.Tensor, ...]]:
        """Give each example's gradients. For fairness, only the reply's logits are formed, and nothing is sketched."""
        gradients = []
        for tokens in examples:
            ids = torch.tensor([tokens.ids], device=self.factors[0].device)
            logits = self.peft(input_ids=ids[:, :-1], logits_to_keep=len(tokens.reply), use_cache=False).logits[0]
            loss = torch.nn.functional.cross_entropy(logits.float(), ids[0, tokens.prompt_end :])
            gradients.append(torch.autograd.grad(loss, self.factors))
        gradients[-1][0].cpu()  # This waits for a GPU to finish.
        return gradients

    def flattened(self, gradients: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Lay one example's gradients out as `lab.gradients` does."""
        return torch.cat([matrix.flatten() for matrix in map(transposed_if_b, gradients, self.sides)]).cpu()


def transposed_if_b(matrix: torch.Tensor, side: str) -> torch.Tensor:
    """Convert between PEFT's layout and a checkpoint's, which stores B transposed."""
    return matrix.T if side == "B" else matrix


def report_error(model: lab.Model, checkpoint: LoraCheckpoint, loop: PeftLoop, chats: list[Tokens]) -> None:
    from_lab = lab.gradients(model, chats, checkpoint=checkpoint, dims=None).tensor()
    from_loop = torch.stack([loop.flattened(gradients) for gradients in loop(chats)])
    relative_errors = (from_lab - from_loop).norm(dim=1) / from_lab.norm(dim=1)
    print(f"largest relative error: {relative_errors.max():.1e}")


def report_speed(model: lab.Model, checkpoint: LoraCheckpoint, loop: PeftLoop, chats: list[Tokens]) -> None:
    methods = {"loop": loop, "lab": partial(lab.gradients, model, checkpoint=checkpoint)}
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(REPEATS):
        for name, method in methods.items():
            start = time.perf_counter()
            method(chats)
            seconds[name].append(time.perf_counter() - start)
    loop_seconds = median(seconds["loop"])
    lab_seconds = median(seconds["lab"])
    print(f"loop {loop_seconds:.1f} s, lab {lab_seconds:.1f} s, {loop_seconds / lab_seconds:.2f} times as fast")


def report_memory(model: lab.Model, checkpoint: LoraCheckpoint, chats: list[Tokens]) -> None:
    resident_bytes = []

    def record_memory(_stage: str, _done: int, _total: int) -> None:
        resident_bytes.append(psutil.Process().memory_info().rss)

    with tempfile.TemporaryDirectory() as folder:
        lab.gradients(model, chats, folder, checkpoint=checkpoint, progress=record_memory)
    print(f"{len(chats)} chats to disk: at most {max(resident_bytes) / 2**30:.2f} GiB between shards")


def main() -> None:
    model = lab.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
    replies = model.generate(general_prompts()[::5], 24)
    chats = [with_end_of_turn(model, reply) for reply in replies if reply.token_ids]
    (checkpoint,) = lab.warm_up(model, chats, steps=1, checkpoints=1)
    loop = PeftLoop(model, checkpoint)
    print(f"{len(chats)} chats, {sum(len(tokens.ids) for tokens in chats)} tokens")
    report_error(model, checkpoint, loop, chats[:4])
    report_speed(model, checkpoint, loop, chats)
    for copies in (4, 16):
        report_memory(model, checkpoint, chats * copies)


if __name__ == "__main__":
    main()
