"""The reports of steering sweeps, persona vectors, projections and views."""
