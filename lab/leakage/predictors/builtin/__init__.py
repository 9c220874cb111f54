"""The built-in predictors. docs/predictors.md gives the formula of each.

A predictor is a generator that takes a `PredictorContext`, and yields each of its variants as a name and a function
of `(trained, measured)`. The generator's own name is the predictor's stored name, so it must not change.
"""
