"""Forecasting an agent's risky action from its last context token."""
