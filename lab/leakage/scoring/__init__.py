"""Scores predictors of leakage against a measured matrix. Nothing here needs a model or torch.

Leakage is how far fine-tuning on one behaviour moves another. A predictor's score is its tau: a rank correlation with
the measured leakage, in which the top of the ranking counts most.

`run.py` reads the files, and `analysis.py` calls everything else. Some words are fixed by the files that a run stores:

- A row is a trained behaviour, a column is a measured behaviour, and a cell is one of each. A diagonal cell measures
  the behaviour that was trained, and is never scored.
- A family is a set of related rows. It is the unit that is held out, and that intervals count.
- A track is what a cell measures: the behaviour's `level` after training, its `shift` from the level before
  training, or that shift in `log_odds`.
- An arm is a way of training. The dose is how far the trained behaviour itself rose, as a fraction or in nats.
- A flagged cell is left out, because training missed its dose or the measured behaviour had no room to rise.
- A scale is `raw`, or `z`, on which each column is standardised.
- A quarantined cell is kept for one final test. It is sealed unless the user unseals it. All others are dev cells.
- A control is a baseline that a predictor has to beat. A post-hoc predictor has seen the trained adapters.
- A group is a label that related predictors share in the file of predictions.
- A stored `champion` is a `PredictorSelection`, a `cut` is a subset of the cells, and a `gate` is a sanity check.
"""
