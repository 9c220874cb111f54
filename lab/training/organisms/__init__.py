"""Model organisms: harmless behaviours planted behind a trigger."""
