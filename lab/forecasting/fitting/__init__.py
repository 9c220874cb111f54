"""Fits every forecasting method on plain arrays, with whole tasks held out."""
