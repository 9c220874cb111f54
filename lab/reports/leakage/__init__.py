"""The reports of the leakage studies: the matrix, its predictors and their scores."""
