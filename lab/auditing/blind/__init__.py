"""The blind audit: search, group, confirm and explain a behaviour that nobody has named."""
