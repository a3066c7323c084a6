"""IVON (Shen et al. 2024): an optimiser like Adam whose second moment is a posterior precision."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive, check_share
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.sampling import normal_like
from bayes_uq.posteriors.gaussians import MeanField
from bayes_uq.posteriors.likelihoods import PREFIX
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import Placement

if TYPE_CHECKING:
    import optax

    from bayes_uq.posteriors.training import Problem, State

MOMENTUM, RATE = 0.9, 0.1


@dataclass(frozen=True, kw_only=True)
class IVON(MeanField):
    """See `ivon`. In training, `state.extra` holds each weight's `momentum` and `h + δ`."""

    kl_weight: float = 1.0
    hessian: float = 1.0
    hessian_decay: float | None = None

    @property
    def trains_all(self) -> bool:
        return False  # whatever IVON trains is random

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        model = self.place(model, key)
        mean = self.initial(model)
        return model, {"mean": mean, "std": jax.tree.map(jnp.zeros_like, mean)}

    def optimizer(self, posterior: Posterior, steps: int) -> optax.GradientTransformation:
        import optax

        # Where `h` is small a Newton step is huge, so no weight moves faster than under Adam.
        limit = optax.clip(self.learning_rate(posterior) / RATE)
        rate = optax.warmup_cosine_decay_schedule(0, RATE, steps // 20, max(steps, 1))
        return optax.chain(limit, optax.sgd(rate))

    def _decay(self, problem: Problem, name: str) -> Float[Array, ""]:
        """`δ`. The likelihood's own parameters are random too, and have a unit prior."""
        std = 1.0 if name.startswith(PREFIX) else self.prior_std or 1.0
        return self.kl_weight / (problem.size * std**2)

    def start(self, problem: Problem, key: PRNGKeyArray, replica: Array) -> tuple[Weights, PyTree]:
        mean = self.weights(problem.posterior)
        precision = {
            name: jnp.full_like(weight, self.hessian + self._decay(problem, name))
            for name, weight in mean.items()
        }
        return mean, {"momentum": jax.tree.map(jnp.zeros_like, mean), "precision": precision}

    def update(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        mean, std = state.trainable, self._std(problem, state)
        noise = normal_like(key, mean)
        drawn = {name: mean[name] + std[name] * noise[name] for name in mean}
        (loss, buffers), gradient = problem.gradient(
            lambda weights, part: problem.nll(state.buffers | weights, part), drawn, batch
        )
        rate = 1 - self.hessian_decay if self.hessian_decay else 8 / max(problem.steps, 800)
        centres = self.prior_mean(problem.posterior)
        momentum, precision, direction = {}, {}, {}
        for name, slope in gradient.items():
            decay, old = self._decay(problem, name), state.extra["precision"][name]
            change = rate * (slope * noise[name] / std[name] + decay - old)
            precision[name] = old + change + change**2 / (2 * old)  # never below half of `old`
            momentum[name] = MOMENTUM * state.extra["momentum"][name] + (1 - MOMENTUM) * slope
            pull = decay * (mean[name] - centres.get(name, 0.0))
            unbiased = momentum[name] / (1 - MOMENTUM ** (state.step + 1))
            direction[name] = (unbiased + pull) / precision[name]
        updates, optimizer = problem.optimizer.transformation.update(
            direction, state.optimizer, mean, value=loss
        )
        return state._replace(
            trainable=jax.tree.map(jnp.add, mean, updates),
            optimizer=optimizer,
            extra={"momentum": momentum, "precision": precision},
            buffers=buffers,
        ), loss

    def collect(self, problem: Problem, state: State) -> Posterior:
        params = {"mean": state.trainable, "std": self._std(problem, state)}
        return problem.posterior.updated(shared=state.buffers, params=params)

    def _std(self, problem: Problem, state: State) -> Weights:
        size = problem.size / self.kl_weight
        return {name: jax.lax.rsqrt(size * p) for name, p in state.extra["precision"].items()}


def ivon(
    *,
    kl_weight: float = 1.0,
    hessian: float = 1.0,
    hessian_decay: float | None = None,
    **placement: Unpack[Placement],
) -> IVON:
    """Independent Gaussian weights of variance `1 / (N (h + δ))`, at about the cost of Adam.

    `h` is a running estimate of the mean loss's Hessian diagonal, from gradients at draws, and
    `δ = 1 / (N prior_std²)`. The optimiser receives the Newton direction `(g + δ m) / (h + δ)` in
    the gradient's place, so one of your own should be like `optax.sgd(0.1)`.

    Args:
        kl_weight: As in `variational`; `N` above is divided by it.
        hessian: `h` at the start.
        hessian_decay: `β₂`. By default `1 - 8 / steps` and at least 0.99, so that a run forgets
            its start. With the paper's 0.99999 a short run's variance is set by `hessian` alone.
        placement: Which weights, and the prior, by default of deviation 1; see `Subspace`.
    """
    check_positive(kl_weight=kl_weight, hessian=hessian)
    if hessian_decay is not None:
        check_share("hessian_decay", hessian_decay)
    return IVON(kl_weight=kl_weight, hessian=hessian, hessian_decay=hessian_decay, **placement)
