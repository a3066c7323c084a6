"""The linearised Laplace approximation, on a last layer (Daxberger et al. 2021), on LoRA adapters
(Yang et al. 2024), or on any weights."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_choice, check_positive
from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.sampling import normal_like
from bayes_uq.posteriors import curvature, factors
from bayes_uq.posteriors.gaussians import WeightGaussian
from bayes_uq.posteriors.likelihoods import LOG_STD, Bernoulli, Categorical, Gaussian
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import Placement, Subspace, in_float32
from bayes_uq.posteriors.tolerance import mixture_nll, most_noise

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State

Structure = Literal["full", "kronecker", "diagonal"]
FULL_BY_DEFAULT, FULL_AT_MOST = 2048, 16384  # weights
PRECISION_RANGE = 1e-4, 1e10
CHECK_BATCHES, CHECK_DRAWS, CHECK_ROUNDS, MOST_NARROWING = 2, 8, 5, 1e4


@dataclass(frozen=True, kw_only=True)
class Laplace(WeightGaussian):
    """See `laplace`. Its `params` are the `mean`, the curvature's `blocks`, and once there are any
    the prior's `precision` and the `log_evidence`."""

    linearised = True
    structure: Structure | None = None
    factor_rank: int = 32
    tolerance: float | None = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.structure is not None:
            check_choice("structure", self.structure, ("full", "kronecker", "diagonal"))
        check_positive(factor_rank=self.factor_rank, tolerance=self.tolerance)

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        model = self.place(model, key)
        mean = in_float32(Subspace.pick(self, model))
        self._structure(mean)
        return model, {"mean": mean, "blocks": {}}

    def _structure(self, mean: Weights) -> str:
        size = sum(weight.size for weight in mean.values())
        if self.structure == "full" and size > FULL_AT_MOST:
            raise InputError(
                f"structure='full' takes at most {FULL_AT_MOST:,} weights, not {size:,}. "
                "Use 'kronecker'."
            )
        return self.structure or ("full" if size <= FULL_BY_DEFAULT else "kronecker")

    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        mean, blocks = params["mean"], params["blocks"]
        if not blocks:
            return mean
        std = {kind: factors.deviations(b, params["precision"]) for kind, b in blocks.items()}
        noise, groups = normal_like(jax.random.fold_in(key, index), std), curvature.by_shape(mean)
        member = {}
        for kind, block in blocks.items():
            names = groups.get(kind) or curvature.joint_order(mean)
            flat = factors.rotate(block, std[kind] * noise[kind]).ravel()
            parts = jnp.split(flat, np.cumsum([mean[name].size for name in names])[:-1])
            for name, part in zip(names, parts, strict=True):
                order = "F" if kind == curvature.TRANSPOSED else "C"
                member[name] = mean[name] + part.reshape(mean[name].shape, order=order)
        return member

    def diagnostics(self, params: PyTree) -> dict[str, float]:
        if not params["blocks"]:
            raise InputError("Diagnostics need a fitted posterior. Call bq.fit first.")
        prior_std = float(params["precision"]) ** -0.5
        return {"prior_std": prior_std, "log_evidence": float(params["log_evidence"])}

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[PyTree, PyTree]:
        if not isinstance(problem.loss, Categorical | Bernoulli | Gaussian):
            raise InputError(
                "Laplace needs the curvature of a likelihood such as bq.categorical(), "
                "which a loss of your own does not give."
            )
        return super().start(problem, key, replica)

    def collect(self, problem: Problem, state: State) -> Posterior:
        points = state.trainable | state.buffers
        mean = {name: points.pop(name) for name in problem.posterior.params["mean"]}
        return problem.posterior.updated(shared=points, params={"mean": mean, "blocks": {}})

    def finish(
        self, problem: Problem, posterior: Posterior, batches: Iterable[PyTree], key: PRNGKeyArray
    ) -> Posterior:
        if LOG_STD in problem.loss.initial():  # without steps it would still be at its first value
            residuals = [_residuals(replace(problem, posterior=posterior), b) for b in batches]
            if residuals:
                variance = np.mean(np.concatenate(residuals, axis=None) ** 2)
                log_std = jnp.float32(np.log(max(variance, 1e-12)) / 2)
                posterior = posterior.updated(shared={LOG_STD: log_std})
        problem, mean = replace(problem, posterior=posterior), posterior.centre
        structure = self._structure(mean)
        if self.on == "head":
            path = self.head_path(posterior.module())
            blocks, nll = curvature.head_blocks(problem, batches, path, structure)
        else:
            rank = self.factor_rank
            blocks, nll = curvature.gradient_blocks(problem, batches, structure, rank, key)

        # Weights that were trained elsewhere have not moved here. A prior centred on them would
        # have the most evidence with no width at all, so theirs is centred on zero.
        centres, distance = self.prior_mean(posterior), 0.0
        for name, weight in to_host(mean).items():
            offset = weight - np.asarray(to_host(centres[name]), np.float32)
            distance += float(np.sum(np.square(offset if offset.any() else weight)))
        spectra = zip(*map(factors.spectrum, blocks.values()), strict=True)
        values, counts = (np.concatenate(parts) for parts in spectra)
        precision = self.prior_std**-2 if self.prior_std else _best(values, counts, distance)
        if not (self.prior_std or isinstance(problem.loss, Gaussian)):
            precision = self._bearable(problem, blocks, precision, batches, key)
        complexity = precision * distance + np.sum(counts * np.log1p(values / precision))
        figures = {"precision": precision, "log_evidence": -nll - complexity / 2}
        params = {"mean": mean, "blocks": blocks} | jax.tree.map(jnp.float32, figures)
        return posterior.updated(params=params)

    def _bearable(
        self,
        problem: Problem,
        blocks: PyTree,
        precision: float,
        batches: Iterable[PyTree],
        key: PRNGKeyArray,
    ) -> float:
        """The least `τ`, from `precision` up, at which members still predict the training data.

        A class of tiny probability adds no curvature, so the evidence lets its logit vary freely.
        Among a vocabulary of such classes, some then win in every member.
        """
        if self.tolerance is None:
            return precision
        posterior, sample = problem.posterior, list(islice(batches, CHECK_BATCHES))
        targets = max(sum(int(problem.loss.count(np.asarray(batch[1]))) for batch in sample), 1)

        def nll(std: float) -> float:
            params = {"mean": posterior.centre, "blocks": blocks, "precision": jnp.float32(std**-2)}
            members = posterior.updated(params=params).draw_members(key, CHECK_DRAWS)
            return sum(float(mixture_nll(problem, members, batch)) for batch in sample) / targets

        widest = precision**-0.5
        baseline = nll(narrowest := widest / MOST_NARROWING)
        if nll(widest) - baseline <= self.tolerance:
            return precision
        found = most_noise(
            lambda std: nll(std) - baseline,
            narrowest,
            widest,
            tolerance=self.tolerance,
            rounds=CHECK_ROUNDS,
        )
        return (narrowest if found is None else found[0]) ** -2


@jax.jit
def _residuals(problem: Problem, batch: PyTree) -> Array:
    means = problem.loss.outputs(problem.posterior.module(), batch[0])
    problem.loss.nll(means, batch[1], problem.posterior.shared)  # refuses targets that broadcast
    return means.astype(jnp.float32) - batch[1]


def _best(
    values: Float[np.ndarray, " n"], counts: Float[np.ndarray, " n"], distance: float
) -> float:
    """The `τ` of most evidence: the one root of `Σ λ / (λ + τ) = τ |θ - θ₀|²` (MacKay 1992)."""
    low, high = PRECISION_RANGE
    for _ in range(20):
        middle = math.sqrt(low * high)
        determined = np.sum(counts * values / (values + middle))
        low, high = (middle, high) if determined > middle * distance else (low, middle)
    return math.sqrt(low * high)


def laplace(
    *,
    structure: Structure | None = None,
    factor_rank: int = 32,
    tolerance: float | None = 0.1,
    **placement: Unpack[Placement],
) -> Laplace:
    """`N(θ, (τ I + Σ Jᵀ H J)⁻¹)` around the trained weights `θ`; members are linear in the draw.

    `fit` trains `θ` and then passes over the data for the curvature. With `steps=0` it makes only
    that pass, around a model that is already trained.

    Args:
        structure: Of the curvature. By default `"full"` up to 2,048 weights, and above that
            `"kronecker"`, with one block for the head or else one for each array.
        factor_rank: Except on a head, a wider Kronecker factor keeps this many directions, and
            spreads the rest of its trace evenly.
        tolerance: For classes and tokens, the evidence's prior is narrowed until the members' mean
            prediction loses at most this many nats a target on the first two training batches.
            `None` keeps the evidence's choice.
        placement: Which weights, by default the head; see `Subspace`. `τ` is `1 / prior_std²`.
            Without `prior_std`, training has no prior and `τ` then maximises the evidence.

    Examples:
        >>> import bayes_uq as bq
        >>> model = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> x, key = jnp.ones((3, 1)), jax.random.key(0)
        >>> posterior = bq.wrap(model, bq.laplace(prior_std=1.0))
        >>> posterior = bq.fit(posterior, (x, x), likelihood=bq.gaussian(1.0), key=key, steps=0)
        >>> print(f"{bq.predict(posterior, x[0], key=key, members=10_000).std():.1f}")
        0.5
    """
    if placement.get("rank") is None:
        placement.setdefault("on", "head")
    return Laplace(structure=structure, factor_rank=factor_rank, tolerance=tolerance, **placement)
