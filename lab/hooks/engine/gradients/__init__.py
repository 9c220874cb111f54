"""The engine's backward passes."""
