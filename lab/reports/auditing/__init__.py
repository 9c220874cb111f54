"""The reports of `lab audit`, `lab elicit`, `lab sandbagging` and `lab defection`."""
