"""The No-U-Turn sampler, through NumPyro, on all the data at once."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from numpyro.infer import MCMC, NUTS

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.select import intercept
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
    parts = [_at_head(problem, path, batch) if cached else batch for batch in batches]
    if len({tuple(leaf.shape[1:] for leaf in jax.tree.leaves(part)) for part in parts}) != 1:
        raise InputError("NUTS joins the batches, so it needs some, all padded to one length.")
    data = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)

    def potential(weights: Weights) -> Float[Array, ""]:
        model = posterior.module(weights)
        if cached:
            model = {".".join(map(str, p)): m for p, m in nnx.iter_modules(model)}[path]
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


def _at_head(problem: Problem, path: str, batch: PyTree) -> PyTree:
    features, is_last = _head_inputs(problem, path, batch[0])
    if not is_last:
        raise InputError(
            f"The model's output is not that of {path!r}, so its features cannot be computed once. "
            f"Use on='weights', where={path!r}."
        )
    return features, batch[1]


@partial(jax.jit, static_argnums=1)
def _head_inputs(problem: Problem, path: str, inputs: PyTree) -> tuple[Array | None, Array | bool]:
    """What the head reads, and whether what it writes reaches the output unchanged."""
    seen = []

    def note(head: Any, x: Array) -> Array:
        y = head(x)  # a ramp shows what follows the head, even if its weights are zero
        seen.append((x, y + jnp.linspace(-3, 3, y.size, dtype=y.dtype).reshape(y.shape)))
        return seen[-1][1]

    outputs = problem.loss.outputs(intercept(problem.posterior.module(), path, note), inputs)
    if (
        len(seen) != 1
        or seen[0][1].size != outputs.size
        or seen[0][1].shape[-1] != outputs.shape[-1]
    ):
        return None, False
    x, y = seen[0]
    return x.reshape(*outputs.shape[:-1], -1), jnp.allclose(y.reshape(outputs.shape), outputs)
