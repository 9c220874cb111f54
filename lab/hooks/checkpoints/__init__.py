"""Reads and writes adapters and checkpoints."""
