"""Checks that the outcomes can support a forecast, scores the held-out forecasts, and draws the conclusion."""
