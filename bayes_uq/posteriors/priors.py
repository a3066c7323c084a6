"""Priors for `variational` other than the Gaussian that `prior_std` gives."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive, check_share
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights, join_path
from bayes_uq.layers.sampling import normals
from bayes_uq.layers.select import intercept
from bayes_uq.layers.weight_noise import kernel_product
from bayes_uq.posteriors.likelihoods import Gaussian, Likelihood


def gaussian_kl(
    mean: ArrayLike, std: ArrayLike, other_mean: ArrayLike, other_std: ArrayLike
) -> Float[Array, ""]:
    """KL of the first diagonal Gaussian from the second, in nats, summed over all entries."""
    log_ratio = 2 * (jnp.log(std) - jnp.log(other_std))
    distance = jnp.subtract(mean, other_mean) / other_std
    return jnp.sum(jnp.expm1(log_ratio) - log_ratio + distance**2) / 2


@dataclass(frozen=True, kw_only=True)
class ScaleMixture:
    """See `scale_mixture`."""

    share: float
    wide: float
    narrow: float

    def log_prob(self, offsets: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The log density of each weight's offset from the prior's centre."""
        import distrax  # here, since it takes a second

        parts = distrax.Normal(0.0, self.wide), distrax.Normal(0.0, self.narrow)
        return jnp.asarray(distrax.MixtureOfTwo(self.share, *parts).log_prob(offsets))


def scale_mixture(
    *, share: float = 0.5, wide: float = 1.0, narrow: float = math.exp(-6)
) -> ScaleMixture:
    """`share N(0, wide²) + (1 - share) N(0, narrow²)`, as in Blundell et al. (2015).

    Examples:
        >>> print(f"{scale_mixture(narrow=0.5).log_prob(jnp.zeros(())):.4f}")
        -0.5135
    """
    check_positive(wide=wide, narrow=narrow)
    check_share("share", share)
    return ScaleMixture(share=share, wide=wide, narrow=narrow)


@dataclass(frozen=True, kw_only=True)
class NoiseContrastive:
    """See `noise_contrastive`."""

    input_std: float
    output_std: float
    weight: float

    def penalty(
        self, model: Any, head: str, std: Weights, loss: Any, batch: PyTree, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """The term to add to the loss. `model` is one draw, but has the head's mean."""
        if not isinstance(loss, Likelihood):
            raise InputError("noise_contrastive needs a likelihood, such as bq.gaussian().")
        (first, *rest), layout = jax.tree.flatten(batch[0])
        continuous, seen = jnp.issubdtype(first.dtype, jnp.floating), []

        def perturb(x: Array) -> Array:
            return x + self.input_std * normals(key, x.shape).astype(x.dtype)

        def moments(layer: Any, features: Array) -> Array:
            features = features if continuous else perturb(features)
            variance = kernel_product(layer, features**2, std[join_path(head, "kernel")] ** 2)
            seen.append((layer(features), variance + std.get(join_path(head, "bias"), 0) ** 2))
            return seen[-1][0]

        inputs = jax.tree.unflatten(layout, [perturb(first) if continuous else first, *rest])
        loss.outputs(intercept(model, head, moments), inputs)
        mean, variance = (part.astype(jnp.float32) for part in seen[-1])
        centre = mean  # a pull of the logits towards zero would outweigh the labels
        if isinstance(loss, Gaussian):
            if loss.per_input:  # raising the predicted noise must not satisfy the prior
                mean, variance = (jnp.split(part, 2, axis=-1)[0] for part in (mean, variance))
            if mean.size != batch[1].size:
                raise InputError(f"noise_contrastive needs {head!r} to give the model's output.")
            centre = batch[1].reshape(mean.shape)
        divergence = gaussian_kl(centre, self.output_std, mean, jnp.sqrt(variance + 1e-12))
        return self.weight * divergence / mean.size


def noise_contrastive(
    *, input_std: float = 0.3, output_std: float = 1.0, weight: float = 0.1
) -> NoiseContrastive:
    """Asks for wide epistemic uncertainty just off the data (Hafner et al. 2019).

    Beside the Gaussian prior on the weights, it adds `weight KL(N(y, output_std²) || q(μ(x̃)))`,
    averaged over outputs. `q(μ(x̃))` is the Gaussian that the head's posterior gives the predicted
    mean at `x̃ = x + input_std ε`; for tokens, `x` is what the head reads. `y` is the target in
    regression; logits are only widened. Standardise the data.
    """
    check_positive(input_std=input_std, output_std=output_std, weight=weight)
    return NoiseContrastive(input_std=input_std, output_std=output_std, weight=weight)
