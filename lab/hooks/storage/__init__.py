"""Activations and directions as files and tables."""
