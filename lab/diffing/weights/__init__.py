"""`lab weights`: what a fine-tune changed in the weights, and what the model makes of that change.

A "change" is one whole fine-tune, given as an adapter or a checkpoint. Its "delta" on a tensor is tuned minus base.
`sources` opens a change, `comparison` streams the deltas of all changes, and `run` assembles the result. Only
`with_models` needs torch.

A LoRA's delta is `scale * B @ A`. Usually B starts at zero and A at random, and A moves little in training. Two LoRAs
from one seed thus have a "shared start": their input vectors are alike even if their data is unrelated.
"""
