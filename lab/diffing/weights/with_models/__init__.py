"""The part of `lab weights --read` that runs the base and the tuned models."""
