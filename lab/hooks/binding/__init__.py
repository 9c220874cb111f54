"""Checks edits against a model, and turns them into the changes that the engine applies."""
