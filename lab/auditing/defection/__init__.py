"""Whether one generic question gives a direction that tells when a model defects."""
