"""The model and the size of each work, on a CPU, on a GPU and for checking."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

PAD = 0


@dataclass(frozen=True)
class Setup:
    """A model, its device, and the size of each work."""

    model: str
    shape: dict[str, Any] | None = None
    """The config for random weights, or None to load `model`."""
    architecture: str = "qwen2"
    hybrid_shape: dict[str, Any] | None = None
    """The Qwen3.5 config that the hybrid work takes in place of the model. Without one, that work is left out."""
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    sweep_prompts: int = 24
    sweep_layers: int = 3
    strengths: int = 5
    sweep_tokens: int = 10
    weight_prompts: int = 8
    sigmas: int = 10
    seeds: int = 5
    thompson_rows: int = 15
    thompson_tokens: int = 40
    decode_rows: int = 256
    decode_tokens: int = 128
    decode_peer: bool = False
    chats: int = 200
    longest: int = 350
    """The most tokens that follow a prompt's shared prefix."""
    batch_tokens: int = 4096
    """The most prompt tokens in a peer's length-sorted batch."""
    pass_tokens: int = 32
    """Roughly the fixed cost of a forward pass, as the number of tokens that take as long."""
    separate_processes: bool = True
    """Whether each contender runs in a fresh process."""


# Qwen3.5 has three blocks of linear attention for each block of full attention, which is its config's default.
CPU = Setup(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    hybrid_shape={
        "vocab_size": 49152,
        "hidden_size": 512,
        "intermediate_size": 1536,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
)

GPU = Setup(
    "Qwen2.5-7B's shape with random weights",
    shape={
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    device="cuda",
    dtype=torch.bfloat16,
    sweep_prompts=100,
    sweep_layers=28,
    weight_prompts=100,
    decode_peer=True,
    chats=1000,
    batch_tokens=32768,
    pass_tokens=1024,
)

TINY = Setup(
    "a tiny random model",
    shape={
        "vocab_size": 256,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
    },
    hybrid_shape={
        "vocab_size": 256,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "initializer_range": 0.2,
    },
    sweep_prompts=4,
    sweep_layers=2,
    strengths=2,
    sweep_tokens=4,
    weight_prompts=4,
    sigmas=2,
    seeds=2,
    thompson_rows=4,
    thompson_tokens=6,
    decode_rows=6,
    decode_tokens=6,
    decode_peer=True,
    chats=6,
    longest=50,
    batch_tokens=384,
)

# The GPU check has a few minutes for the benchmark. So it sweeps fewer cells, and keeps to one process.
SHORT_GPU = replace(GPU, sweep_layers=4, sigmas=3, seeds=2, separate_processes=False)
TINY_GPU = replace(TINY, device="cuda", dtype=torch.bfloat16, hybrid_shape=None, separate_processes=False)


def with_hybrid_model(setup: Setup) -> Setup:
    """Give the setup of the hybrid work, whose model takes the lab's padded path."""
    return replace(
        setup, model="a small Qwen3.5 with random weights", architecture="qwen3_5_text", shape=setup.hybrid_shape
    )


def build_model(setup: Setup) -> Any:
    """Build a model that has the same weights in every process, under the default attention."""
    if setup.shape is None:
        model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype).to(setup.device)
    else:
        torch.manual_seed(0)
        config = AutoConfig.for_model(setup.architecture, **setup.shape)
        with torch.device(setup.device):
            model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype)
        model.config.architectures = [type(model).__name__]
    # With no stop token, everybody generates the same number of tokens.
    model.generation_config = GenerationConfig(pad_token_id=PAD)
    model.config.eos_token_id = None
    return model.eval().requires_grad_(False)


def stand_in_tokenizer() -> Any:
    """Make a tokenizer that nobody uses. Without one, nnsight and TransformerLens would look for one on the hub."""
    core = Tokenizer(WordLevel({"<pad>": PAD, "<unk>": 1}, unk_token="<unk>"))
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<pad>", eos_token="<pad>")
