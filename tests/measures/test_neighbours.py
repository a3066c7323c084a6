import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

from bayes_uq.measures.neighbours import neighbours_vote


def test_votes_are_scikit_learns():
    random = np.random.default_rng(0)
    x, new = np.split(100 + 3 * random.normal(size=(700, 4)), [100])
    labels, variance = random.integers(3, size=100), x.var(0).sum()
    theirs = KNeighborsClassifier(32, weights=lambda d: np.exp(-2 * d**2 / variance)).fit(x, labels)
    votes = neighbours_vote(x, labels, new, classes=4)
    assert votes[:, :3] == pytest.approx(theirs.predict_proba(new)) and not votes[:, 3].any()
