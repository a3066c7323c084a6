"""Deep ensembles (Lakshminarayanan et al. 2017), and LoRA ensembles (Wang et al. 2023)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights, modules, split
from bayes_uq.layers.select import intercept
from bayes_uq.posteriors.ensemble import Ensemble
from bayes_uq.posteriors.posterior import Posterior, wrap
from bayes_uq.posteriors.subspace import Placement, stack, take

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State


@dataclass(frozen=True, kw_only=True)
class DeepEnsemble(Ensemble):
    """See `deep_ensemble`."""

    members: int = 5
    bagging: bool = False
    adversarial: float | None = None

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, Weights]:
        model = self.place(model, key)
        return model, self.starts(model, key, self.members)

    @property
    def replicas(self) -> int:
        return self.members

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[Weights, None]:
        member, weights = take(problem.posterior.params, replica), self.weights(problem.posterior)
        return {n: member.get(n, w).astype(jnp.float32) for n, w in weights.items()}, None

    def objective(
        self, problem: Problem, trainable: Weights, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        weights = state.buffers | trainable
        nll, buffers = problem.nll(weights, batch)
        if self.adversarial is not None:  # averaged, so that the data does not count twice
            nll = (nll + _adversarial_nll(problem, weights, batch, self.adversarial)) / 2
        return nll + self.penalty(problem, trainable), buffers

    def collect(self, problem: Problem, state: State) -> Posterior:
        members = problem.posterior.params | state.trainable | state.buffers
        return problem.posterior.updated(params=members)


def deep_ensemble(
    members: int = 5,
    *,
    bagging: bool = False,
    adversarial: float | None = None,
    **placement: Unpack[Placement],
) -> DeepEnsemble:
    """Members trained apart, each with its own data order and optimiser state, in one program.

    One member is plain fine-tuning, or with `rank=` plain LoRA. For a model that is not yet
    trained, pass `pretrained=False`, so that members also start from different weights.

    Args:
        bagging: Give each member a bootstrap resample. This usually costs accuracy.
        adversarial: Also train on `x + e sign(∇x loss)`, where `e` is this share (the paper's is
            0.01) of each feature's range in the batch. For tokens, `x` is their embedding.
        placement: Which weights; see `Subspace`.
    """
    check_positive(members=members, adversarial=adversarial)
    return DeepEnsemble(members=members, bagging=bagging, adversarial=adversarial, **placement)


def ensemble_of(models: Sequence[nnx.Module]) -> Posterior:
    """An ensemble of existing models of one architecture. Arrays that they share are held once.

    Examples:
        >>> ensemble = ensemble_of([nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in range(4)])
        >>> ensemble.params["kernel"].shape
        (4, 2, 3)
    """
    members = [split(model)[1] for model in models]
    shapes = [{name: weight.shape for name, weight in member.items()} for member in members]
    if not shapes or any(shape != shapes[0] for shape in shapes):
        raise InputError("ensemble_of needs one or more models, all with the same layers.")
    first = members[0]
    differing = [
        name
        for name, weight in first.items()
        if jnp.issubdtype(weight.dtype, jnp.floating)
        and any(member[name] is not weight for member in members)
    ]
    method = DeepEnsemble(members=len(models))
    graph, shared = (one := wrap(models[0], DeepEnsemble(members=1))).graph, one.shared
    params = stack([{name: member[name] for name in differing or one.params} for member in members])
    return Posterior(shared, params, graph, method)


def _adversarial_nll(
    problem: Problem, weights: Weights, batch: PyTree, share: float
) -> Float[Array, ""]:
    """The loss after the fast gradient sign step on the first input, or on its embedding."""
    (first, *rest), layout = jax.tree.flatten(batch)

    def nll(change: Callable[[Array], Array], weights: Weights) -> Array:
        model = problem.model(weights)
        if jnp.issubdtype(first.dtype, jnp.floating):
            return problem.score(model, jax.tree.unflatten(layout, [change(first), *rest]), weights)

        def embed(layer: Any, *inputs: Any, **options: Any) -> PyTree:
            (x, *others), structure = jax.tree.flatten(layer(*inputs, **options))
            return jax.tree.unflatten(structure, [change(x), *others])

        return problem.score(intercept(model, _embedding_path(model), embed), batch, weights)

    frozen, seen = jax.lax.stop_gradient(weights), []

    def note_shape(x: Array) -> Array:
        seen.append(jax.ShapeDtypeStruct(x.shape, x.dtype))
        return x

    jax.eval_shape(lambda: nll(note_shape, frozen))
    slope = jax.grad(lambda shift: nll(lambda x: x + shift, frozen))(jnp.zeros_like(seen[0]))

    def attack(x: Array) -> Array:
        spread = jnp.ptp(x, axis=tuple(range(max(x.ndim - 1, 1))))
        return x + jax.lax.stop_gradient(share * spread * jnp.sign(slope))

    return nll(attack, weights)


def _embedding_path(model: nnx.Module) -> str:
    layers = modules(model)
    named = [path for path in ("embed", "embeddings") if path in layers]
    tables = {path: m.num_embeddings for path, m in layers.items() if isinstance(m, nnx.Embed)}
    if not named and not tables:
        raise InputError("Adversarial training needs float inputs, or a model with an nnx.Embed.")
    return named[0] if named else max(tables, key=tables.__getitem__)
