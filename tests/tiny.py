"""Tiny random models, and a tokenizer that needs no download."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, LAYERS, VOCABULARY = 32, 3, 260
START, STOP = 256, 257

CHAT = (
    "{% for m in messages %}{{ '<|turn|>' + m.role[0] + ':' + m.content + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>a:{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "bos_token_id": START,
    "eos_token_id": STOP,
    "pad_token_id": STOP,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
_WINDOW = {"sliding_window": 4}
_MIXED = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

# Every window and threshold is shorter than the rows that the tests run.
PACKED = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "mistral": _LLAMA | _WINDOW,
    "phi3": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _LLAMA | _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
    "gemma3_text": _LLAMA | _MIXED,
    "gemma4_text": _LLAMA
    | _WINDOW
    | {
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt2": {"n_positions": 512},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
    "mixtral": _LLAMA | _EXPERTS,
    "qwen2_moe": _LLAMA
    | _MIXED
    | {
        "use_sliding_window": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "gpt_oss": _LLAMA | _MIXED | _EXPERTS,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
# These run only in the tests that name them.
RARE = {
    "qwen3_5_text": _LLAMA | _DELTA_NET,
    "qwen3_next": _LLAMA
    | _DELTA_NET
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {
        "intermediate_size": 48,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "cohere": _LLAMA,
    "rwkv": {"attention_hidden_size": WIDTH, "intermediate_size": 48},
}
PADDED = {
    "bloom": {},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba": {"state_size": 4},
    "llama4_text": _LLAMA
    | {
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 4,
        "floor_scale": 12,
        "moe_layers": [],
        "no_rope_layer_interval": 2,
    },
}

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
MULTIMODAL = {
    "gemma3": {
        "text_config": _MIXED | {"tie_word_embeddings": True},
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": {
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "num_position_embeddings": 16,
            "patch_size": 2,
        },
    },
    "llama4": {
        "text_config": {"intermediate_size_mlp": 48, "num_local_experts": 2},
        "vision_config": _VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "mistral3": {
        "text_config": {"model_type": "mistral"},
        "vision_config": _VISION | {"model_type": "pixtral"},
        "tie_word_embeddings": False,
    },
}


def multimodal_model(kind, seed=0):
    """A model of the class that the family's checkpoints are saved as, with its vision tower."""
    settings = copy.deepcopy(MULTIMODAL[kind])
    settings["text_config"] = _COMMON | _LLAMA | settings["text_config"]
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(kind, **settings)
        return AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


def hf_model(kind="llama", seed=0, **settings):
    config = AutoConfig.for_model(kind, **(_COMMON | (PACKED | PADDED | RARE)[kind] | settings))
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


def trained(hf):
    """Biases start at zero and gains at one, which would hide a fault in either."""
    for seed, weight in enumerate(hf.parameters()):
        if weight.ndim == 1 or not weight.any():
            weight.data += 0.3 * vector(seed, weight.numel()).view(weight.shape)
    return hf


def tokenizer(template=CHAT, adds_start=False):
    """One token a byte."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|spare|>"])
    if adds_start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def vector(seed, width=WIDTH):
    return torch.randn(width, generator=torch.Generator().manual_seed(seed))


def ids(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
