"""Finds out how a transformers model is built, and whether it has changed."""
