"""Chooses cells of noise without seeing the behaviour, by how often they make the model leak a secret that we gave."""
