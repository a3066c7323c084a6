"""Training-free Bayesianisation (Shi et al. 2024) of LoRA adapters that are already trained."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive
from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import variables
from bayes_uq.posteriors.gaussians import MeanField
from bayes_uq.posteriors.likelihoods import Likelihood
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import On, in_float32
from bayes_uq.posteriors.tolerance import mixture_nll, most_noise

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State

NEGLIGIBLE = 1e-5  # of an adapter's largest singular value; such a direction gets no noise


@dataclass(frozen=True, kw_only=True)
class TFB(MeanField):
    """See `tfb`. Once fitted, its `params` include `figures`: `std` and the `nll_rise` at it."""

    on: On = "lora"
    tolerance: float
    bounds: tuple[float, float]
    rounds: int
    draws: int

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        if self.on != "lora":
            raise InputError("tfb needs LoRA adapters: use bq.load_peft or deep_ensemble(rank=).")
        model = self.place(model, key)
        adapters = {n: v for n, v in variables(model).items() if isinstance(v, nnx.LoRAParam)}
        mean = in_float32({name: v for name, v in adapters.items() if name.endswith("a")})
        return model, {"mean": mean, "std": {n: jnp.zeros(a.shape[-1]) for n, a in mean.items()}}

    def diagnostics(self, params: PyTree) -> dict[str, float]:
        return {name: float(value) for name, value in params.get("figures", {}).items()}

    def steps(self, asked: int | None) -> int:
        if asked:
            raise InputError("tfb trains nothing, so give no steps or epochs.")
        return 0

    def collect(self, problem: Problem, state: State) -> Posterior:
        return problem.posterior

    def finish(
        self, problem: Problem, posterior: Posterior, batches: Iterable[PyTree], key: PRNGKeyArray
    ) -> Posterior:
        if not isinstance(problem.loss, Likelihood):
            raise InputError("tfb needs a likelihood such as bq.next_token(), not a loss function.")
        mean, unit, ups = {}, {}, {}
        for name, a in posterior.centre.items():
            up = name[:-1] + "b"
            mean[name], ups[up], unit[name] = _align(*to_host((a, posterior.shared[up])))
        if not any(std.any() for std in unit.values()):
            raise InputError(
                "The adapters are untrained. Use bq.around(bq.load_peft(folder, model), bq.tfb())."
            )
        mean, ups = jax.device_put((mean, ups))

        def at(std: float) -> Posterior:
            deviations = jax.device_put({name: std * scale for name, scale in unit.items()})
            return posterior.updated(shared=ups, params={"mean": mean, "std": deviations})

        def nll(std: float) -> float:
            trial = replace(problem, posterior=at(std))
            members = trial.posterior.draw_members(key, self.draws)  # the same noise at every `std`
            return sum(float(mixture_nll(trial, members, batch)) for batch in batches)

        targets = sum(int(problem.loss.count(np.asarray(batch[1]))) for batch in batches)
        if not targets or not math.isfinite(baseline := nll(0.0)):
            raise InputError("tfb needs data with a finite loss. Check that labels are in range.")
        found = most_noise(
            lambda std: (nll(std) - baseline) / targets,
            *self.bounds,
            tolerance=self.tolerance,
            rounds=self.rounds,
        )
        if found is None:
            warnings.warn(
                "Even the least noise tried raises the loss by more than the tolerance, so there "
                "is none and all members agree. Lower bounds or raise tolerance.",
                stacklevel=4,
            )
        figures = dict(zip(("std", "nll_rise"), found or (0.0, 0.0), strict=True))
        fitted = at(figures["std"])
        return fitted.updated(
            params=fitted.params | {"figures": jax.tree.map(jnp.float32, figures)}
        )


def _align(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`A U` and `diag(d) Vᵀ` from `B = U diag(d) Vᵀ`, and `1 / d`."""
    rows = b.reshape(len(b), -1).astype(float)
    squares, turn = np.linalg.eigh(rows @ rows.T)  # unlike a thin SVD, it keeps a rank above `out`
    kept = squares > NEGLIGIBLE**2 * squares[-1]
    inverse = kept / np.sqrt(np.where(kept, squares, 1))
    a, b, inverse = (x.astype(np.float32) for x in (a @ turn, np.tensordot(turn.T, b, 1), inverse))
    return a, b, inverse


def tfb(
    *,
    tolerance: float = 0.003,
    bounds: tuple[float, float] = (1e-4, 1e-1),
    rounds: int = 6,
    draws: int = 8,
) -> TFB:
    """As much noise on trained adapters as the loss bears. Give it to `around`, then `fit`.

    The noise on each `A B` is isotropic, of deviation `std`, within the outputs that `B` spans.
    `fit` trains nothing: it bisects for `std` on a few hundred anchor examples, whose labels may be
    the model's own predictions, in `(rounds + 1) draws` forward passes.

    Args:
        tolerance: By how many nats a target the NLL of the members' mean prediction may rise.
        bounds: Between which `std` is sought, on a log scale.
        rounds: Of bisection.
        draws: Members in each round.
    """
    check_positive(tolerance=tolerance, rounds=rounds, draws=draws)
    if len(bounds) != 2 or not 0 < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"bounds must be (low, high) with 0 < low < high, not {bounds}.")
    return TFB(tolerance=tolerance, bounds=(bounds[0], bounds[1]), rounds=rounds, draws=draws)
