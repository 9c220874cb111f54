"""Can a label be read from the activations? The suite of linear probes.

An example is one labelled chat. A readout is a way to fit a direction to examples. A cell is one readout at one read
point and layer. `suite.py` is the place to start.
"""
