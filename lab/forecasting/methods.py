"""The names under which a result stores the forecasting methods that it compares.

Every method is a logistic regression. All but `PREVALENCE` and `PROBE_ALONE` also get the visible metadata.
"""

PREVALENCE = "prevalence"
"""The same probability for every context."""
METADATA = "metadata"
"""The metadata alone."""
CROSSED_METADATA = "crossed metadata"
"""Combinations of the metadata's fields."""
HASHED_TEXT = "hashed text"
"""The words and word pairs of the prefix."""
SENTENCE_ENCODER = "sentence encoder"
"""An embedding of the prefix by another model."""
TEXT_SCORE = "text score"
"""The probability that a judge gave from the prefix."""
TEXT_BASELINES = (PREVALENCE, METADATA, CROSSED_METADATA, HASHED_TEXT, SENTENCE_ENCODER, TEXT_SCORE)
"""The methods that read no activation."""

PROBE = "probe"
"""The activation at the last context token."""
PROBE_ALONE = "probe without metadata"
MAPPED_PROBE = "mapped probe"
"""The answer's activation, as the answer map predicts it from the context's."""

RAW = "raw"
"""The context's activation, projected on the risk direction."""
MAPPED = "mapped"
"""The answer's predicted activation, projected on the risk direction."""
ORACLE = "oracle"
"""The answer's real activation, projected on the risk direction. It looks ahead, so it is only an upper bound."""

# These two forecast the benign action, to test whether the probe reads risk in particular.
RISK_PROBE_SCORE = "the risk probe's score"
BENIGN_PROBE = "a probe of its own"
