"""What the nearest labelled rows say. Sizes vary from call to call, so this runs on the host."""

import numpy as np
from jaxtyping import Float, Int

_MOST_VOTERS = 16384  # beyond this a random few vote, so that the cost is not quadratic
_CHUNK = 512


def neighbours_vote(
    features: Float[np.ndarray, "rows features"],
    labels: Int[np.ndarray, " rows"],
    new: Float[np.ndarray, "new features"],
    *,
    classes: int,
    neighbours: int = 32,
) -> Float[np.ndarray, "new classes"]:
    """Each class's share of the nearest rows, weighted by `exp(-2 d² / v)`.

    `d` is the Euclidean distance, and `v` the rows' mean squared distance from their mean.

    Examples:
        >>> neighbours_vote(np.c_[[-1, 1]], np.r_[0, 1], np.c_[[0, 0.25]], classes=2).round(2)
        array([[0.5 , 0.5 ],
               [0.12, 0.88]])
    """
    voters = np.random.default_rng(0).permutation(len(features))[:_MOST_VOTERS]
    x, centre = features[voters], features.mean(0)
    x, labels, count = x - centre, labels[voters], min(neighbours, len(voters))
    squares = np.sum(x**2, 1)
    votes, variance = np.zeros((len(new), classes)), squares.mean() or 1.0
    for start in range(0, len(new), _CHUNK):
        far = squares - 2 * (new[start : start + _CHUNK] - centre) @ x.T  # d² less a constant
        nearest = np.argpartition(far, count - 1, axis=1)[:, :count]
        far = np.take_along_axis(far, nearest, 1)
        weights = np.exp(-2 * (far - far.min(1, keepdims=True)) / variance)
        np.add.at(votes, (start + np.arange(len(far))[:, None], labels[nearest]), weights)
    return votes / votes.sum(1, keepdims=True)
