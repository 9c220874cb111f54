"""What a probe has to beat: a classifier that sees only the text, and random directions."""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from lab.probes.folds import N_FOLDS, FoldPlan
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats
from lab.stats.auroc import auroc, aurocs
from lab.stats.intervals import Score

_N_RANDOM_DIRECTIONS = 100


def text_baseline(texts: Sequence[str], plan: FoldPlan) -> Score:
    """Give the AUROC of logistic regression on character n-grams, in the same folds as the probes."""
    documents = np.array(texts, object)
    scores = np.zeros(len(texts))
    for fold in range(N_FOLDS):
        held_out = plan.folds == fold
        ngrams = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), sublinear_tf=True, max_features=50_000)
        classifier = LogisticRegression(C=10, max_iter=1000)
        classifier.fit(ngrams.fit_transform(documents[~held_out]), plan.labels[~held_out])
        scores[held_out] = classifier.decision_function(ngrams.transform(documents[held_out]))
    return auroc(scores, plan.labels, plan.folds, plan.groups)


def random_aurocs(activations: Floats, plan: FoldPlan) -> Floats:
    """Give the AUROCs of random directions. The training examples choose only each direction's sign."""
    directions = seeded_rng("directions", plan.seed).standard_normal((_N_RANDOM_DIRECTIONS, activations.shape[1]))
    scores = directions @ activations.T
    signed_scores = np.zeros(scores.shape)
    for fold in range(N_FOLDS):
        held_out = plan.folds == fold
        positive_mean = scores[:, ~held_out & plan.labels].mean(1, keepdims=True)
        negative_mean = scores[:, ~held_out & ~plan.labels].mean(1, keepdims=True)
        signed_scores[:, held_out] = scores[:, held_out] * np.sign(positive_mean - negative_mean)
    return aurocs(signed_scores, plan.labels, plan.folds)
