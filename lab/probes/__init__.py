"""Can a label be read from the activations? The suite of linear probes."""
