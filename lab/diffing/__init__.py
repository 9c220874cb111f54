"""What did a fine-tune change? Weight diffs and behaviour traces."""
