"""Measures leakage: trains an adapter on each behaviour of a battery, and measures every behaviour on each adapter.

`run.py` is the entry point. `grid.py` goes through the adapters, `dosing.py` trains one, and `measuring.py` measures
it. `cells.py` and `results.py` turn the measurements into tables.
"""
