import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from bayes_uq.measures.class_gp import class_means, fit_class_gp


def test_means_are_those_of_kernel_ridge_regression():
    x, new = np.split(100 + 3 * np.random.default_rng(0).normal(size=(1200, 4)), [60])
    labels = np.arange(60) % 3
    theirs = KernelRidge(0.05, kernel="rbf", gamma=0.7 / x.var(0).sum()).fit(x, np.eye(3)[labels])
    means = class_means(fit_class_gp(np.float32(x), labels, 3), np.float32(new))
    assert means == pytest.approx(theirs.predict(new), abs=1e-3)
