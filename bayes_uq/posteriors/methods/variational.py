"""Mean-field variational inference: Bayes by Backprop (Blundell et al. 2015), Bayesian LoRA
(Wang et al. 2024) and rank-one Bayesian networks (Dusenberry et al. 2020)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from bayes_uq.checks import check_choice, check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights, join_path
from bayes_uq.layers.projection import feature_shapes
from bayes_uq.layers.rank_one import FastWeight
from bayes_uq.layers.sampling import normal_like
from bayes_uq.layers.weight_noise import kernel_sites, with_flipout, with_local_noise
from bayes_uq.posteriors.features import layer_at
from bayes_uq.posteriors.gaussians import MeanField
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.priors import NoiseContrastive, gaussian_kl
from bayes_uq.posteriors.subspace import Placement, Subspace, in_float32

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State

Estimator = Literal["flipout", "local", "draws"]
PRIOR_STD = {"weights": 1.0, "head": 1.0, "lora": 0.2, "rank_one": 0.1}
ADAPTER_STD = 2e-3  # BLoB's first deviations are near this


@dataclass(frozen=True, kw_only=True)
class Variational(MeanField):
    """See `variational`."""

    estimator: Estimator = "flipout"
    prior: Any = None
    kl_weight: float = 1.0
    initial_std: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("estimator", self.estimator, ("flipout", "local", "draws"))
        check_positive(kl_weight=self.kl_weight, initial_std=self.initial_std)

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        model = self.place(model, key)
        chosen = Subspace.pick(self, model)
        if self.on in ("lora", "rank_one"):
            chosen = {name: v for name, v in chosen.items() if _is_random_adapter(name, v)}
        mean = in_float32(chosen)
        std = {name: self._first_std(weight) for name, weight in mean.items()}
        if isinstance(self.prior, NoiseContrastive):
            kernel = join_path(self.last_layer(model), "kernel")
            if kernel not in (picked := self.pick(model)):
                raise InputError(f"noise_contrastive needs a head that trains; {kernel} does not.")
            mean |= in_float32({kernel: picked[kernel]})
            # The contrastive term divides by the head's variance, so that cannot start tiny.
            inputs = math.prod(feature_shapes(layer_at(model, self.last_layer(model)))[0])
            wide = self.initial_std or self.prior.output_std / (3 * math.sqrt(inputs))
            std[kernel] = jnp.full(mean[kernel].shape, wide, jnp.float32)
        return model, {"mean": mean, "std": std}

    def _first_std(self, weight: Array) -> Array:
        if self.initial_std is not None or self.on in ("lora", "rank_one"):
            return jnp.full(weight.shape, self.initial_std or ADAPTER_STD, jnp.float32)
        return jnp.full_like(weight, jnp.maximum(0.01 * jnp.sqrt(jnp.mean(weight**2)), 1e-4))

    # The optimiser moves `rho`. On adapters the deviation is its square, as in BLoB, which leaves
    # small values much sooner than a softplus does.

    def _std(self, rho: Weights) -> Weights:
        if self.on in ("lora", "rank_one"):
            return {name: r**2 + 1e-12 for name, r in rho.items()}
        return jax.tree.map(jax.nn.softplus, rho)

    def _rho(self, std: Weights) -> Weights:
        if self.on in ("lora", "rank_one"):
            return jax.tree.map(jnp.sqrt, std)
        return {name: s + jnp.log(-jnp.expm1(-s)) for name, s in std.items()}

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Array
    ) -> tuple[dict[str, Weights], None]:
        posterior = problem.posterior
        return {"mean": self.weights(posterior), "rho": self._rho(posterior.params["std"])}, None

    def objective(
        self, problem: Problem, trainable: PyTree, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        draw_key, layer_key, input_key = jax.random.split(key, 3)
        mean, std = state.buffers | trainable["mean"], self._std(trainable["rho"])
        offsets = jax.tree.map(jnp.multiply, std, normal_like(draw_key, std))
        drawn = {name: mean[name] + offset for name, offset in offsets.items()}

        sites = {} if self.estimator == "draws" else kernel_sites(problem.model(mean))
        model = problem.model(mean | {n: w for n, w in drawn.items() if n not in sites})
        if kernels := [name for name in sites if name in std]:
            if self.estimator == "local":
                model = with_local_noise(model, {n: std[n] for n in kernels}, layer_key)
            else:
                rows = len(jax.tree.leaves(batch)[0])
                model = with_flipout(model, {n: offsets[n] for n in kernels}, layer_key, rows)
        loss = problem.score(model, batch, mean)
        buffers = problem.buffers_of(model)

        if isinstance(self.prior, NoiseContrastive):
            head = self.last_layer(problem.model(mean))
            fixed = join_path(head, "kernel"), join_path(head, "bias")
            model = problem.model(mean | {n: w for n, w in drawn.items() if n not in fixed})
            loss += self.prior.penalty(model, head, std, problem.loss, batch, input_key)
        warmed = jnp.minimum((state.step + 1) / max(problem.steps // 2, 1), 1)
        divergence = self.divergence(problem.posterior, mean, std, drawn)
        return loss + warmed * self.kl_weight * divergence / problem.size, buffers

    def divergence(
        self, posterior: Posterior, mean: Weights, std: Weights, drawn: Weights
    ) -> Float[Array, ""]:
        """`KL(q || prior)` in nats: exact for a Gaussian prior, or else estimated at `drawn`."""
        centres = self.prior_mean(posterior)

        def joined(weights: Weights) -> Array:
            return jnp.concatenate([jnp.ravel(weights[name] - centres[name]) for name in std])

        deviations = jnp.concatenate([jnp.ravel(s) for s in std.values()])
        if self.prior is None or isinstance(self.prior, NoiseContrastive):
            return gaussian_kl(joined(mean), deviations, 0, self.prior_std or PRIOR_STD[self.on])
        entropy = jnp.sum(jnp.log(deviations) + math.log(2 * math.pi * math.e) / 2)
        return -entropy - jnp.sum(self.prior.log_prob(joined(drawn)))

    def collect(self, problem: Problem, state: State) -> Posterior:
        points, std = state.trainable["mean"] | state.buffers, self._std(state.trainable["rho"])
        mean = {name: points.pop(name) for name in std}
        return problem.posterior.updated(shared=points, params={"mean": mean, "std": std})


def _is_random_adapter(name: str, variable: nnx.Variable) -> bool:
    last = name.rpartition(".")[2]
    return isinstance(variable, nnx.LoRAParam | FastWeight) and last in ("a", "r", "s")


def variational(
    *,
    estimator: Estimator = "flipout",
    prior: Any = None,
    kl_weight: float = 1.0,
    initial_std: float | None = None,
    **placement: Unpack[Placement],
) -> Variational:
    """Independent Gaussian weights that minimise `E[mean NLL] + kl_weight KL(q || prior) / N`.

    With `rank=` this is BLoB: `A` is random, while `B` and the head are point estimates. With
    `on="rank_one"` the fast weights `r` and `s` are. Members are always plain draws of the weights.

    Args:
        estimator: The noise in training. `"flipout"` gives each example its own draw of the
            kernels; `"draws"` gives the batch one; `"local"` draws a layer's outputs, which treats
            tokens as independent and so changes the objective of a sequence model.
        prior: `scale_mixture()`, `noise_contrastive()`, or a scalar distrax distribution of each
            weight's offset from the prior's centre. By default a Gaussian of deviation
            `prior_std`: 1, or 0.2 on LoRA, or 0.1 on fast weights.
        kl_weight: Reached halfway through the run. Below 1 the posterior is tempered.
        initial_std: By default 1% of each array's root mean square, or 0.002 on adapters.
        placement: Which weights; see `Subspace`.

    Examples:
        >>> import bayes_uq as bq
        >>> posterior = bq.wrap(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), bq.variational(rank=2))
        >>> {name: std.shape for name, std in posterior.params["std"].items()}
        {'a': (4, 2)}
    """
    if prior is not None and not isinstance(prior, NoiseContrastive):
        shapes = getattr(prior, "batch_shape", ()), getattr(prior, "event_shape", ())
        if not hasattr(prior, "log_prob") or any(shapes):
            raise InputError(
                f"The prior must be a distribution of one number, such as bq.scale_mixture() or "
                f"distrax.Laplace(0, 1), not {prior!r}."
            )
        if placement.get("prior_std") is not None:
            raise InputError("Give prior or prior_std, not both.")
    return Variational(
        estimator=estimator, prior=prior, kl_weight=kl_weight, initial_std=initial_std, **placement
    )
