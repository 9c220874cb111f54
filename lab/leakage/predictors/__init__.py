"""Predicts a leakage matrix from the base model, without training on the data.

A predictor gives each cell a number, which is higher where it expects more leakage. `run.py` and `user_data.py` are the
entry points. `context.py` holds what a predictor may read, `catalogue.py` lists the predictors, and `builtin/` defines
them.
"""
