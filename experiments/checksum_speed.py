"""How long does it take to recognise a 7B model? Times the checksum of bfloat16 weights in Qwen2.5-7B's shape.

It needs 16 GB of memory, on a GPU if there is one.
"""

import time

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from lab.hooks.introspection.checksum import checksums

config = Qwen2Config(
    vocab_size=152_064,
    hidden_size=3584,
    intermediate_size=18_944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.to_empty(device="cuda" if torch.cuda.is_available() else "cpu")
for weight in model.parameters():
    weight.data.fill_(0.01)  # The time does not depend on the values, but untouched memory would be quicker to read.

seconds = []
for _ in range(3):
    start = time.perf_counter()
    checksums(model, None)
    seconds.append(time.perf_counter() - start)
print(f"{model.num_parameters() / 1e9:.1f}B weights on {model.device}: {sorted(seconds)[1]:.1f} s, median of three")
