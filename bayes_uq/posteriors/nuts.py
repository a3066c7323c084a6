"""The No-U-Turn sampler, through NumPyro, on all the data at once."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpyro.infer import MCMC, NUTS

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.posteriors.features import head_features, layer_at
from bayes_uq.posteriors.likelihoods import Likelihood
from bayes_uq.posteriors.subspace import take
from bayes_uq.posteriors.training import Problem


def run_nuts(
    method: Any, problem: Problem, starts: Weights, batches: Iterable[PyTree], key: PRNGKeyArray
) -> PyTree:
    """`draws` as `[chains, draws, ...]`, and which transitions were `diverging`."""
    posterior, likelihood = problem.posterior, problem.loss
    path = method.head_path(posterior.module()) if method.on == "head" else ""
    cached = bool(path) and isinstance(likelihood, Likelihood)
    parts = [(head_features(problem, path, b[0]), b[1]) if cached else b for b in batches]
    if len({tuple(leaf.shape[1:] for leaf in jax.tree.leaves(part)) for part in parts}) != 1:
        raise InputError("NUTS joins the batches, so it needs some, all padded to one length.")
    data = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

    def potential(weights: Weights) -> Float[Array, ""]:
        model = posterior.module(weights)
        if cached:
            model = layer_at(model, path)
        return problem.size * (
            problem.score(model, data, weights) + method.penalty(problem, weights)
        )

    if not jnp.isfinite(jax.jit(potential)(take(starts, 0))):
        raise InputError("The loss is not finite. Check the inputs, and that labels are in range.")
    sampler = MCMC(
        NUTS(potential_fn=potential),
        num_warmup=method.warmup,
        num_samples=method.draws,
        num_chains=method.chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    sampler.run(key, init_params=starts if method.chains > 1 else take(starts, 0))
    return {
        "draws": sampler.get_samples(group_by_chain=True),
        "diverging": sampler.get_extra_fields(group_by_chain=True)["diverging"],
    }
