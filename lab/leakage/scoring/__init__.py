"""Scores predictors of leakage against a measured matrix. Nothing here needs a model or torch.

`run.py` reads the files, and `analysis.py` calls everything else. Some words are fixed by the files that a run stores:

- A row is a trained behaviour, a column is a measured behaviour, and a cell is one of each. A diagonal cell measures
  the behaviour that was trained, and is never scored.
- A family is a set of related rows. It is the unit that is held out, and that intervals count.
- A track is what a cell measures: its `level`, its `shift`, or its shift in `log_odds`.
- A scale is `raw`, or `z`, on which each column is standardised.
- A quarantined cell is kept for one final test. It is sealed unless the user unseals it. All others are dev cells.
- A control is a baseline that a predictor has to beat. A post-hoc predictor has seen the trained adapters.
- A stored `champion` is a `Selection`, a stored `cut` is a subset of the cells, and a stored `gate` is a sanity check.
"""
