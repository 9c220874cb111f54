"""Step 1 of the audit. The prefix search and the noise search propose prefixes, and screening completes them."""
