"""Checks a call's edits and reads against a model, and turns them into the rows and reads that the engine runs."""
