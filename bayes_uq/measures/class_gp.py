"""Classification as exact GP regression on one-hot labels. Far from the data every mean is 0.

The kernel matrix may take gigabytes, so it is built and factorised in place, on the host.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg

Features = Float[np.ndarray, "rows features"]

_SHARPNESS, _NOISE = 0.7, 0.05
_CHUNK = 1024


class ClassGP(NamedTuple):
    """The training rows after `shift` and `scale`, and `(K + noise I)⁻¹ Y`."""

    shift: Float[np.ndarray, " features"]
    scale: float
    inputs: Features
    weights: Float[np.ndarray, "rows classes"]


def fit_class_gp(features: Features, labels: Int[np.ndarray, " rows"], classes: int) -> ClassGP:
    """The kernel is `exp(-0.7 d² / v)`, where `v` is the sum of the features' variances."""
    shift, scale = features.mean(0), float(np.sqrt(features.var(0).sum() / _SHARPNESS)) or 1.0
    inputs = (features - shift) / scale
    gram = _kernel(inputs, inputs)
    gram.flat[:: len(gram) + 1] += _NOISE
    root = linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
    targets = np.eye(classes, dtype=gram.dtype)[labels]
    return ClassGP(shift, scale, inputs, linalg.cho_solve(root, targets, check_finite=False))


def class_means(gp: ClassGP, features: Features) -> Float[np.ndarray, "rows classes"]:
    """Each class's posterior mean.

    Examples:
        >>> gp = fit_class_gp(np.c_[[-1.0, 1.0]], np.r_[0, 1], 2)
        >>> class_means(gp, np.c_[[1.0, 99.0]]).round(2).tolist()
        [[0.0, 0.95], [0.0, 0.0]]
    """
    chunks = np.split((features - gp.shift) / gp.scale, range(_CHUNK, len(features), _CHUNK))
    return np.concatenate([_kernel(chunk, gp.inputs) @ gp.weights for chunk in chunks])


def _kernel(a: Features, b: Features) -> Float[np.ndarray, "a b"]:
    exponent = (2 * a) @ b.T
    exponent -= np.sum(a**2, 1)[:, None]
    exponent -= np.sum(b**2, 1)
    return np.exp(exponent, out=exponent)
