"""`lab weights`: what a fine-tune changed in the weights, and what the model makes of that change."""
