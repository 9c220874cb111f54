"""The reports of `lab rollouts`, `lab map` and `lab forecast`."""
