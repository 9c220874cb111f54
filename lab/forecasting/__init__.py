"""Can a risky action be seen coming? Forecasts from the activation at a context's last token. Start at forecast.py."""
