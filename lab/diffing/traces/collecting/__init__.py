"""`lab trace` runs one model over a suite of prompts, and writes its trace."""
