"""Which direction carries a trait? Persona vectors, steering sweeps, the logit lens and sparse autoencoders."""
