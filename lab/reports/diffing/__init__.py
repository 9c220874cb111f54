"""The reports of weight diffs, behaviour traces and their diffs."""
