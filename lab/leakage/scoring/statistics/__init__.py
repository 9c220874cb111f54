"""The statistics of scoring. They take arrays, and treat the family as the independent unit."""
