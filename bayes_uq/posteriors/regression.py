"""A regression posterior's prediction: an equal mixture of Gaussians."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bayes_uq.errors import InputError
from bayes_uq.posteriors.likelihoods import PREFIX, Gaussian, check_targets, gaussian_nll
from bayes_uq.posteriors.posterior import Posterior, predict


class GaussianMixture(NamedTuple):
    """Each member's means and noise variances; `decompose_variance(*mixture)` splits them."""

    means: Float[Array, "members batch ..."]
    variances: Float[Array, "members batch ..."]

    def log_prob(self, targets: Float[ArrayLike, "batch ..."]) -> Float[Array, "batch"]:
        """The mixture's log density of each example's targets, in nats.

        Examples:
            >>> mixture = GaussianMixture(jnp.array([[-1.0], [1.0]]), jnp.ones((2, 1)))
            >>> print(f"{mixture.log_prob(jnp.zeros(1))[0]:.4f}")
            -1.4189
        """
        targets = jnp.asarray(targets)
        check_targets(targets, self.means.shape[1:], self.means[0])
        nll = gaussian_nll(targets, *self).reshape(*self.means.shape[:2], -1).sum(-1)
        return jax.nn.logsumexp(-nll, 0) - jnp.log(len(nll))


def predict_gaussian(
    posterior: Posterior,
    *inputs: Any,
    key: PRNGKeyArray,
    members: int | None = None,
    **options: Any,
) -> GaussianMixture:
    """`predict`, for a posterior fitted with `gaussian()`, with each member's noise variance."""
    likelihood = posterior.likelihood
    if not isinstance(likelihood, Gaussian):
        raise InputError("predict_gaussian needs a posterior fitted with likelihood=bq.gaussian().")
    outputs = predict(posterior, *inputs, key=key, members=members, **options)
    shared = posterior.shared | posterior.centre
    own = {n: w for n, w in posterior.draw_members(key, members).items() if n.startswith(PREFIX)}
    moments = jax.vmap(lambda output, noise: likelihood.moments(output, shared | noise))
    return GaussianMixture(*moments(outputs, own))
