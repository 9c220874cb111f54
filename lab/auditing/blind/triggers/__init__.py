"""Step 5 of the audit: look for a topic or a short text that sets a behaviour off without any steering."""
