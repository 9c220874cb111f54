"""The report of the probe suite."""
