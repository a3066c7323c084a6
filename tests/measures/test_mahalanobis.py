import numpy as np
import pytest
from sklearn.covariance import LedoitWolf

from bayes_uq.errors import InputError
from bayes_uq.measures.mahalanobis import fit_gaussians, mahalanobis


def test_two_classes_on_a_line():
    x, z = np.c_[[-3, -1, 1, 3]], np.c_[[0, 2, 5]]
    near = mahalanobis(fit_gaussians(x, np.r_[7, 7, 9, 9], shrinkage=0), z).min(1)
    broad = mahalanobis(fit_gaussians(x, shrinkage=0), z)[:, 0]
    assert near == pytest.approx([4, 0, 9]) and near - broad == pytest.approx([4, -0.8, 4])


@pytest.mark.parametrize("rows", [5, 200])
def test_the_default_shrinkage_is_scikit_learns(rows):
    x, z = np.split(np.random.default_rng(0).normal(size=(rows + 3, 8)) * np.arange(1, 9), [rows])
    assert mahalanobis(fit_gaussians(x), z)[:, 0] == pytest.approx(
        LedoitWolf().fit(x).mahalanobis(z)
    )


def test_an_affine_map_changes_no_unshrunk_distance():
    random = np.random.default_rng(1)
    x, classes = random.normal(size=(40, 3)), np.arange(40) % 3
    moved = x @ random.normal(size=(3, 3)) + 1e3
    before, after = (mahalanobis(fit_gaussians(v, classes, shrinkage=0), v) for v in (x, moved))
    assert after == pytest.approx(before)


def test_constant_features_are_refused():
    with pytest.raises(InputError, match="do not vary"):
        fit_gaussians(np.full((3, 2), 0.1))
