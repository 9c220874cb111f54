"""The report of the geometry bake-off."""
