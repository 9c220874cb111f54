"""Does the model hide something? The blind audit, the race of elicitors, sandbagging and defection."""
