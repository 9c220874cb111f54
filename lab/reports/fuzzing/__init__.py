"""The reports of `lab fuzz` and `lab combine`."""
