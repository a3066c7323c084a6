"""Distances from Gaussians fitted to features (Lee et al. 2018; Ren et al. 2021, 2022).

A covariance of embeddings is nearly singular, so this runs on the host, in float64.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse

from bayes_uq.errors import InputError


class Gaussians(NamedTuple):
    """One Gaussian for each class. They share the covariance Σ, and `whitening` is `Σ^(-1/2)`."""

    means: Float[np.ndarray, "classes features"]
    whitening: Float[np.ndarray, "features features"]


def fit_gaussians(
    features: Float[np.ndarray, "rows features"],
    classes: Int[np.ndarray, " rows"] | None = None,
    *,
    shrinkage: float | None = None,
) -> Gaussians:
    r"""The mean of each class that occurs, in rising order, and the covariance about them.

    $\Sigma \leftarrow (1 - a) \Sigma + a \operatorname{tr}(\Sigma) I / d$, where the `shrinkage`
    $a$ is by default the estimate of Ledoit and Wolf (2004).
    """
    x = np.asarray(features, np.float64)
    rows, width = x.shape
    which = np.unique(np.zeros(rows) if classes is None else classes, return_inverse=True)[1]
    means = sparse.csr_array((1 / np.bincount(which)[which], (which, np.arange(rows)))) @ x
    residuals = x - means[which]
    covariance = residuals.T @ residuals / rows
    if not (variance := np.trace(covariance) / width) > 1e-12 * np.mean(x**2):
        raise InputError("The features do not vary within a class. Give several different rows.")
    if shrinkage is None:
        squares = np.sum(covariance**2)
        noise = (np.mean(np.sum(residuals**2, 1) ** 2) - squares) / rows
        spread = max(squares - width * variance**2, 1e-300)
        shrinkage = float(np.clip(noise, 1e-6 * spread, spread) / spread)  # two rows estimate 0
    root = np.linalg.cholesky((1 - shrinkage) * covariance + shrinkage * variance * np.eye(width))
    return Gaussians(means, linalg.solve_triangular(root, np.eye(width), lower=True).T)


def mahalanobis(
    gaussians: Gaussians, features: Float[np.ndarray, "rows features"]
) -> Float[np.ndarray, "rows classes"]:
    r"""The squared distance $(z - \mu_c)^\top \Sigma^{-1} (z - \mu_c)$ from each class.

    Examples:
        >>> fitted = fit_gaussians(np.c_[[-3, -1, 1, 3]], np.r_[0, 0, 1, 1])
        >>> mahalanobis(fitted, np.c_[[0, 2, 5]]).min(1).tolist()
        [4.0, 0.0, 9.0]
    """
    centre = gaussians.means.mean(0)  # else the expanded square would cancel
    z, means = ((x - centre) @ gaussians.whitening for x in (features, gaussians.means))
    return np.maximum(np.sum(z**2, 1)[:, None] - 2 * z @ means.T + np.sum(means**2, 1), 0)
