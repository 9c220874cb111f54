"""What a forecast reads from the model: activations, the risk direction and the answer map."""
