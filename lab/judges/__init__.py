"""Judges score a reply for a behaviour: by a pattern, by a function, with a local model or with Claude."""
