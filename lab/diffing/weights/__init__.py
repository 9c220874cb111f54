"""`lab weights`: what a fine-tune changed in the weights, and what the model makes of that change.

A "change" is one whole fine-tune, given as an adapter or a checkpoint. Its "delta" on a tensor is tuned minus base.
`sources` opens a change, `comparison` streams the deltas of all changes, and `run` assembles the result. Only
`with_models` needs torch.
"""
