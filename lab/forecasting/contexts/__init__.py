"""Contexts, which are what a forecast is fitted on, and the tables and Inspect logs that they are read from."""
