"""Markov chains: SGLD (Welling and Teh 2011), SGHMC (Chen et al. 2014), their cyclical form
(Zhang et al. 2020), and NUTS (Hoffman and Gelman 2014)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_choice, check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.sampling import normal_like
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import Placement, Subspace, take

if TYPE_CHECKING:
    import optax

    from bayes_uq.posteriors.training import Problem, State

Sampler = Literal["sghmc", "sgld", "nuts"]
MOMENTUM = {"sgld": 0.0, "sghmc": 0.9}
EXPLORATION = 0.8  # the share of a cycle that runs without noise


@dataclass(frozen=True, kw_only=True)
class MCMC(Subspace):
    """See `mcmc`. Its `params` are `draws`, each `[chains, draws, ...]`, and NUTS's `diverging`."""

    sampler: Sampler
    chains: int
    draws: int
    step_size: float
    temperature: float
    cycles: int | None
    warmup: int
    descent: float = 0.25
    prior_std: float | None = 1.0

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        model = self.place(model, key)
        starts = self.starts(model, key, self.chains)
        return model, {"draws": {name: w[:, None] for name, w in starts.items()}}

    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        # A stride near the golden ratio spreads the first few members over the whole run.
        draws = self.size(params) // self.chains
        stride = next(s for s in count(round(0.618 * draws)) if math.gcd(s, draws) == 1)
        chain, position = index % self.chains, draws - 1 - (index // self.chains * stride) % draws
        return {name: weight[chain, position] for name, weight in params["draws"].items()}

    def centre(self, params: PyTree) -> Weights:
        # The mean of draws from different modes is no model, except for a linear head.
        draws = params["draws"].items()
        return {name: w.mean((0, 1)) if self.on == "head" else w[0, -1] for name, w in draws}

    def size(self, params: PyTree) -> int:
        return math.prod(next(iter(params["draws"].values())).shape[:2])

    def diagnostics(self, params: PyTree) -> dict[str, float]:
        from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

        flat = [np.reshape(w, (*w.shape[:2], -1)) for w in params["draws"].values()]
        if flat[0].shape[1] < 4:
            raise InputError("Diagnostics need a fitted posterior with at least 4 draws a chain.")
        with np.errstate(invalid="ignore", divide="ignore"):
            r_hat = np.concatenate([split_gelman_rubin(w.astype(float)) for w in flat])
            sizes = np.concatenate([effective_sample_size(w.astype(float)) for w in flat])
        figures = {"r_hat": float(r_hat.max()), "effective_sample_size": float(sizes.min())}
        if "diverging" in params:
            figures["divergences"] = int(params["diverging"].sum())
        return figures

    @property
    def replicas(self) -> int:
        return self.chains

    @property
    def updates_state(self) -> bool:
        return self.sampler != "nuts" and super().updates_state

    def steps(self, asked: int | None) -> int:
        return 0 if self.sampler == "nuts" else super().steps(asked)

    def optimizer(self, posterior: Posterior, steps: int) -> optax.GradientTransformation:
        return super().optimizer(posterior, int(self.descent * steps))

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[Weights, PyTree]:
        last = {name: w[replica, -1] for name, w in problem.posterior.params["draws"].items()}
        weights = {name: last.get(name, w) for name, w in self.weights(problem.posterior).items()}
        slots = 0 if self.sampler == "nuts" else len(self._recorded_steps(problem.steps))
        draws = jax.tree.map(lambda w: jnp.zeros((slots, *w.shape), w.dtype), weights)
        return weights, {"velocity": jax.tree.map(jnp.zeros_like, weights), "draws": draws}

    def _cycle(self, steps: int) -> tuple[int, int]:
        """The step at which the sampler takes over from the optimiser, and a cycle's length."""
        length = (steps - int(self.descent * steps)) // (self.cycles or 1)
        return steps - length * (self.cycles or 1), length

    def _recorded_steps(self, steps: int) -> Int[np.ndarray, "draws"]:
        first, length = self._cycle(steps)
        cycles, skipped = (self.cycles, EXPLORATION) if self.cycles else (1, 1 / 3)
        per_cycle = math.ceil(self.draws / cycles)
        gap = (length - math.ceil(skipped * length)) // per_cycle
        if gap < 1:
            raise InputError(
                f"{steps} steps are too few to keep {self.draws} draws a chain after burn-in. "
                "Ask for more steps or fewer draws."
            )
        ends = first + length * np.arange(1, cycles + 1) - 1
        return (ends[:, None] - gap * np.arange(per_cycle)[::-1]).ravel()[-self.draws :]

    def update(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        if self.sampler == "nuts":
            raise InputError("NUTS takes no steps. Call bq.finish with the batches, or use bq.fit.")
        descended, loss, gradient = problem.descend(state, batch, key)
        first, length = self._cycle(problem.steps)
        sampling, momentum = state.step >= first, MOMENTUM[self.sampler]
        rate, temperature = jnp.float32(self.step_size), jnp.float32(self.temperature)
        if self.cycles:
            phase = (state.step - first) % length / length
            rate *= (1 + jnp.cos(jnp.pi * phase)) / 2
            temperature *= phase >= EXPLORATION
        spread = jnp.sqrt(2 * rate * (1 - momentum) * temperature / problem.size)
        due = self._recorded_steps(problem.steps) == state.step
        slot = jnp.where(due.any(), due.argmax(), self.draws)
        weights, velocity, draws = {}, {}, {}
        noise = normal_like(key, gradient)
        for name, weight in state.trainable.items():
            kick = spread * noise[name] - rate * gradient[name]
            velocity[name] = jnp.where(sampling, momentum * state.extra["velocity"][name] + kick, 0)
            weights[name] = jnp.where(sampling, weight + velocity[name], descended.trainable[name])
            draws[name] = state.extra["draws"][name].at[slot].set(weights[name], mode="drop")
        extra = {"velocity": velocity, "draws": draws}
        return descended._replace(trainable=weights, extra=extra), loss

    def collect(self, problem: Problem, state: State) -> Posterior:
        draws = state.extra["draws"]
        if self.sampler == "nuts" or state.step < problem.steps:
            draws = {name: weight[:, None] for name, weight in state.trainable.items()}
        # Batch statistics belong to a chain: other chains' hidden units mean other things.
        kept = next(iter(draws.values())).shape[1]
        buffers = {name: b[:, None].repeat(kept, 1) for name, b in state.buffers.items()}
        return problem.posterior.updated(params={"draws": draws | buffers})

    def finish(
        self, problem: Problem, posterior: Posterior, batches: Iterable[PyTree], key: PRNGKeyArray
    ) -> Posterior:
        if self.sampler == "nuts":
            from bayes_uq.posteriors.nuts import run_nuts  # NumPyro is slow to import

            starts = {name: w[:, 0] for name, w in posterior.params["draws"].items()}
            posterior = posterior.updated(params=run_nuts(self, problem, starts, batches, key))
            figures = posterior.diagnostics()
            if figures["divergences"] or not figures["r_hat"] < 1.05:
                warnings.warn(f"NUTS may not have converged: {figures}.", stacklevel=4)
        draws = posterior.params["draws"]
        if all((draws[name] == w).all() for name, w in take(take(draws, 0), 0).items()):
            warnings.warn("All draws are alike. Raise step_size or temperature.", stacklevel=4)
        return posterior


def mcmc(
    sampler: Sampler = "sghmc",
    *,
    chains: int | None = None,
    draws: int | None = None,
    step_size: float | None = None,
    temperature: float = 1.0,
    cycles: int | None = None,
    warmup: int = 500,
    descent: float = 0.25,
    **placement: Unpack[Placement],
) -> MCMC:
    """Members are draws from Markov chains. `posterior.diagnostics()` says if they mixed.

    With `g` the gradient of `mean NLL - log prior / N`, a step is
    `v ← β v - η g + sqrt(2 η (1 - β) T / N) ε; w ← w + v`, where `β` is 0.9 for SGHMC and 0 for
    SGLD. NUTS uses all the data at once and no steps or optimiser; by default it samples the head,
    on features computed once.

    Args:
        chains: By default 4, or 2 on adapters.
        draws: Kept from each chain. By default 25, or 8 on adapters, or 500 for NUTS.
        step_size: `η`. By default 0.001 for SGHMC and 0.01 for SGLD.
        temperature: `T`. At 1 the chains target the Bayesian posterior.
        cycles: Lower `η` along a cosine this many times, with noise and draws only in the last
            fifth of each cycle.
        warmup: NUTS's steps of adaptation.
        descent: The share of the steps that the optimiser drives first, to reach a mode. Without
            cycles, a third of the rest is burn-in.
        placement: Which weights, and the prior, by default of deviation 1; see `Subspace`.
    """
    check_choice("sampler", sampler, (*MOMENTUM, "nuts"))
    check_positive(chains=chains, draws=draws, step_size=step_size, cycles=cycles, warmup=warmup)
    if not temperature >= 0 or (sampler == "nuts" and (temperature != 1 or cycles or step_size)):
        raise InputError("The temperature is at least 0; NUTS takes none, nor cycles or step_size.")
    if not 0 <= descent < 1:
        raise InputError(f"descent is a share of the steps, from 0 to below 1, not {descent}.")
    adapters = placement.get("rank") is not None or placement.get("on") in ("lora", "rank_one")
    if sampler == "nuts" and not adapters:
        placement.setdefault("on", "head")
    return MCMC(
        sampler=sampler,
        chains=chains or (2 if adapters else 4),
        draws=draws or (500 if sampler == "nuts" else 8 if adapters else 25),
        step_size=step_size or (1e-2 if sampler == "sgld" else 1e-3),
        temperature=temperature,
        cycles=cycles,
        warmup=warmup,
        descent=descent,
        **placement,
    )


def to_arviz(posterior: Posterior) -> Any:
    """An MCMC posterior's chains as the `xarray.DataTree` that ArviZ takes."""
    if not isinstance(posterior.method, MCMC):
        raise InputError("Only a posterior made with bq.mcmc() has chains to export.")
    try:
        from arviz_base import from_dict
    except ImportError:
        raise InputError("Exporting needs ArviZ: pip install 'bayes-uq[arviz]'.") from None
    params = jax.device_get(posterior.params)
    groups = {"posterior": params["draws"]}
    if "diverging" in params:
        groups["sample_stats"] = {"diverging": params["diverging"]}
    return from_dict(groups)
