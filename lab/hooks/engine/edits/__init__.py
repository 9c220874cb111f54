"""Applies the changes of a batch's rows to activations, weights and logits."""
