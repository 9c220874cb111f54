"""Training on reply tokens: LoRAs, full fine-tunes, per-example gradients and model organisms."""
