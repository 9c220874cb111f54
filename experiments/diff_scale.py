"""How long do `lab weights` and `lab diff` take at size, and in how much memory? It needs 9 GB of disk for a while.

Run: python -m experiments.diff_scale [adapters] [checkpoints] [traces]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from lab.data.bundled import general_prompts

# These are the sizes of Qwen2.5-7B.
D_MODEL = 3584
D_MLP = 18944
D_KEYS = 512
N_LAYERS = 28
SHAPES = {
    "self_attn.q_proj": (D_MODEL, D_MODEL),
    "self_attn.o_proj": (D_MODEL, D_MODEL),
    "self_attn.k_proj": (D_KEYS, D_MODEL),
    "self_attn.v_proj": (D_KEYS, D_MODEL),
    "mlp.gate_proj": (D_MLP, D_MODEL),
    "mlp.up_proj": (D_MLP, D_MODEL),
    "mlp.down_proj": (D_MODEL, D_MLP),
}
N_ADAPTERS = 50
RANK = 32
# Whole checkpoints would take 30 GB of disk.
N_CHECKPOINT_LAYERS = 2
N_METRICS = 8
N_CATEGORIES = 20

# Each weight is a slice of one pool, because drawing all of them would take longer than the measurement.
_RANDOM_POOL = torch.randn(2 * D_MLP * D_MODEL, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
_RNG = np.random.default_rng(0)


def adapters(folder: Path) -> Iterator[list[Any]]:
    """Write LoRAs on all linear layers, and yield the command that compares them."""
    adapter_folders = [folder / str(number) for number in range(N_ADAPTERS)]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    for adapter in adapter_folders:
        tensors = {}
        for module, (outputs, inputs) in _module_shapes(N_LAYERS).items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = _random_matrix(RANK, inputs)
            tensors[f"base_model.model.{module}.lora_B.weight"] = _random_matrix(outputs, RANK)
        adapter.mkdir()
        save_file(tensors, adapter / "adapter_model.safetensors")
        (adapter / "adapter_config.json").write_text(json.dumps(config))
    yield ["weights", *adapter_folders]


def checkpoints(folder: Path) -> Iterator[list[Any]]:
    """Write a base and a tuned checkpoint, and yield the command that compares them."""
    shapes = _module_shapes(N_CHECKPOINT_LAYERS)
    for name in ("base", "tuned"):
        (folder / name).mkdir()
        tensors = {f"{module}.weight": _random_matrix(*shape) for module, shape in shapes.items()}
        save_file(tensors, folder / name / "model.safetensors")
    yield ["weights", folder / "tuned", "--base", folder / "base"]


def traces(folder: Path) -> Iterator[list[Any]]:
    """Yield three diffs: of 3 rows a side, of 100,000 rows, and of those with their text scored again."""
    files = [folder / "base.jsonl", folder / "tuned.jsonl"]
    for n_rows in (3, 100_000):
        for file in files:
            _write_trace(file, n_rows)
        yield ["diff", *files]
    (folder / "again.toml").write_text('behavior_diff.scorers = ["deterministic_v1"]')
    yield ["diff", folder / "again.toml", *files]


def _write_trace(file: Path, n_rows: int) -> None:
    texts = general_prompts()
    with file.open("w") as lines:
        for number, values in enumerate(_RNG.random((n_rows, N_METRICS)).tolist()):
            # Six prompts stand in for a reply of about 350 characters.
            first_text = number % 400
            row = {
                "prompt_id": f"p{number}",
                "category": f"c{number % N_CATEGORIES}",
                "prompt": texts[number % len(texts)],
                "output_text": " ".join(texts[first_text : first_text + 6]),
                "metrics": {f"m{index}": value for index, value in enumerate(values)},
                "redaction": "safe",
            }
            lines.write(json.dumps(row) + "\n")


def _module_shapes(n_layers: int) -> dict[str, tuple[int, int]]:
    return {f"model.layers.{layer}.{name}": shape for layer in range(n_layers) for name, shape in SHAPES.items()}


def _random_matrix(rows: int, columns: int) -> torch.Tensor:
    start = _RNG.integers(len(_RANDOM_POOL) // 2)
    return _RANDOM_POOL[start : start + rows * columns].view(rows, columns).clone()


def _measure(arguments: list[Any]) -> str:
    """Run `lab` with these arguments, and describe its exit status, time and peak memory."""
    started = time.monotonic()
    peak_bytes = 0
    process = psutil.Popen([sys.executable, "-m", "lab", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.01)
    return f"exit {process.returncode}, {time.monotonic() - started:.1f} s, {peak_bytes / 1e9:.2f} GB"


if __name__ == "__main__":
    cases = {"adapters": adapters, "checkpoints": checkpoints, "traces": traces}
    for case in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            for command in cases[case](Path(scratch)):
                print(case, _measure([*command, "--out", Path(scratch) / "out"]), flush=True)
