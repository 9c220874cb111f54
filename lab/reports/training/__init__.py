"""The report of a planted organism."""
