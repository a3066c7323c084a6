"""Linear regression with unit noise and a unit Gaussian prior, whose posterior is known exactly."""

import jax
import numpy as np
from flax import nnx

import bayes_uq as bq

KEY = jax.random.key(0)
X = np.array([[1, 0], [1, 1], [1, 2]], np.float32)
Y = np.array([[1], [2], [2]], np.float32)
MEAN = np.array([0.8, 0.6])
COVARIANCE = np.array([[6, -3], [-3, 4]]) / 15


def line():
    return nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))


def fit_line(method, data=(X, Y), **options):
    options = {"likelihood": bq.gaussian(1.0), "key": KEY} | options
    return bq.fit(bq.wrap(line(), method), data, **options)


def kernels(posterior, members=None):
    """Each member's two weights, read off its predictions."""
    return np.asarray(bq.predict(posterior, np.eye(2), key=KEY, members=members))[..., 0]
