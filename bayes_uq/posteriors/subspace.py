"""Where a method acts, written once: all weights, LoRA, rank-one fast weights, or the head."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_choice, check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Graph, Weights, modules, variables
from bayes_uq.layers.lora import LoRA, initial_a
from bayes_uq.layers.projection import LINEAR_LAYERS
from bayes_uq.layers.rank_one import FastWeight, RankOne
from bayes_uq.layers.select import Where, replace_layers, select
from bayes_uq.posteriors.likelihoods import PREFIX
from bayes_uq.posteriors.method import Method
from bayes_uq.posteriors.posterior import Posterior

if TYPE_CHECKING:
    import optax

    from bayes_uq.posteriors.training import Problem, State

On = Literal["weights", "lora", "rank_one", "head"]
HEADS = ("head", "classifier")
ADAPTERS = (nnx.LoRAParam, FastWeight)
DEFAULT_RANK = 8
LARGE_MODEL = 10**6  # weights; such a model is fine-tuned at a far lower rate


class Placement(TypedDict, total=False):
    """The options that `Subspace` gives every method."""

    on: On
    where: Where | None
    rank: int | None
    alpha: float | None
    head: str | bool
    pretrained: bool
    prior_std: float | None


@dataclass(frozen=True, kw_only=True)
class Subspace(Method):
    """A method over some of a model's weights. As it stands, it fits one point: the MAP estimate.

    Attributes:
        on: `"weights"`, `"lora"` (implied by `rank`), `"rank_one"` or `"head"`.
        where: Which layers; see `bayes_uq.layers.select`. By default every weight; for adapters,
            every linear layer but the head and `lm_head`; for `"head"`, the model's last layer.
        rank: Of the LoRA adapters, whose update is scaled by `alpha / rank`.
        alpha: By default twice the rank.
        head: The layer that trains in full beside adapters. `True` looks for one called `head` or
            `classifier`, and `False` keeps it frozen.
        pretrained: The model's weights are worth keeping, so the prior is centred on them. If not,
            it is centred on zero, and members and chains start from initialisations of their own.
        prior_std: Of a Gaussian prior on each weight; `None` for no prior.
    """

    on: On = "weights"
    where: Where | None = None
    rank: int | None = None
    alpha: float | None = None
    head: str | bool = True
    pretrained: bool = True
    prior_std: float | None = None

    def __post_init__(self) -> None:
        check_choice("on", self.on, get_args(On))
        if self.on == "head" and self.rank is not None:
            raise InputError("on='head' takes no rank. For adapters and the head, give only rank.")
        check_positive(rank=self.rank, alpha=self.alpha, prior_std=self.prior_std)
        if self.on == "weights" and self.rank is not None:
            object.__setattr__(self, "on", "lora")
        if self.on == "lora" and self.rank is None:
            object.__setattr__(self, "rank", DEFAULT_RANK)
        if isinstance(self.where, list):
            object.__setattr__(self, "where", tuple(self.where))

    def place(self, model: nnx.Module, key: PRNGKeyArray, **lora: Any) -> nnx.Module:
        """The model with this subspace's layers. It still computes the same function."""
        if self.on == "weights":
            return model
        if self.on == "head":  # a copy unties the head from the embedding
            return replace_layers(model, [self.head_path(model)], lambda _, head: nnx.clone(head))

        def adapt(number: int, layer: nnx.Module) -> nnx.Module:
            layer = RankOne(layer) if self.on == "rank_one" else layer
            if self.rank is None:
                return layer
            alpha, own_key = self.alpha or 2 * self.rank, jax.random.fold_in(key, number)
            return LoRA(layer, rank=self.rank, alpha=alpha, key=own_key, **lora)

        return replace_layers(model, self.adapted_paths(model), adapt)

    def adapted_paths(self, model: nnx.Module) -> list[str]:
        """The linear layers that get adapters."""
        if self.where is not None:
            return list(select(model, self.where))
        skipped = ["lm_head", *self._trained_heads(model)]
        return list(
            select(model, lambda path, _: not any(f".{s}." in f".{path}." for s in skipped))
        )

    def head_path(self, model: nnx.Module) -> str:
        """The layer that `on="head"` means."""
        if self.where is not None or isinstance(self.head, str):
            found = list(select(model, self.head if self.where is None else self.where))  # type: ignore[arg-type]
        elif isinstance(model, (nnx.Sequential, *LINEAR_LAYERS)):
            found = list(select(model, "*"))[-1:]
        else:
            found = _named(model, (*HEADS, "lm_head"))
        if len(found) != 1:
            raise InputError(
                f"on='head' needs one layer, but found {found or 'none'}. Name it with where=."
            )
        return found[0]

    def last_layer(self, model: nnx.Module) -> str:
        """The head's path, also where `where` places something else."""
        return (self if self.on == "head" else replace(self, where=None)).head_path(model)

    def _trained_heads(self, model: nnx.Module) -> list[str]:
        if isinstance(self.head, str):
            return list(select(model, self.head, kinds=(nnx.Module,)))
        return _named(model, HEADS) if self.head else []

    def pick(self, placed: nnx.Module) -> dict[str, nnx.Variable]:
        """The variables of a placed model that this method fits."""
        if self.on == "head":
            paths = [self.head_path(placed)]
        elif self.on != "weights":
            paths = self._trained_heads(placed)
        else:
            paths = [""] if self.where is None else [*select(placed, self.where, kinds=(object,))]
        layers = modules(placed)
        chosen = {id(v) for path in paths for v in variables(layers[path]).values()}
        adapters = ADAPTERS if self.on in ("lora", "rank_one") else ()
        picked: dict[str, nnx.Variable] = {
            name: variable
            for name, variable in variables(placed).items()
            if isinstance(variable, adapters)
            or (id(variable) in chosen and isinstance(variable, nnx.Param))
        }
        if not picked:
            raise InputError("The chosen layers have no nnx.Param, so there is nothing to fit.")
        return picked

    def initial(self, placed: nnx.Module) -> Weights:
        """The weights to fit, in float32, from a placed model."""
        return in_float32(self.pick(placed))

    def starts(self, placed: nnx.Module, key: PRNGKeyArray, count: int) -> Weights:
        """Where members or chains begin, stacked. The first begins at the model's weights."""
        first = self.initial(placed)
        others = [self.restart(first, jax.random.fold_in(key, n)) for n in range(1, count)]
        return stack([first, *others])

    def weights(self, posterior: Posterior) -> Weights:
        """The weights to fit, and the likelihood's own, in float32, at the posterior's centre."""
        centre = posterior.shared | posterior.centre
        names = [*_roles(self, posterior.graph), *(n for n in centre if n.startswith(PREFIX))]
        return {name: centre[name].astype(jnp.float32) for name in names}

    def restart(self, weights: Weights, key: PRNGKeyArray) -> Weights:
        """Another initialisation: a new `A` for LoRA, and new weights unless `pretrained`.

        Shuffling a freshly initialised array draws again from its initialiser, whichever it was,
        provided that its entries were independent.
        """
        fresh = dict(weights)
        shuffle = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation
        for number, (name, weight) in enumerate(weights.items()):
            if self.rank and name.rpartition(".")[2] == "a":
                fresh[name] = initial_a(jax.random.fold_in(key, number), weight.shape)
            elif not self.pretrained:
                fresh[name] = jnp.asarray(shuffle(np.ravel(weight)).reshape(weight.shape))
        return fresh

    def prior_mean(self, posterior: Posterior) -> dict[str, Array | float]:
        """The pretrained weights, and zero for adapters. The likelihood's own have no prior."""
        return {
            name: posterior.shared[name] if self.pretrained and not adapter else 0.0
            for name, adapter in _roles(self, posterior.graph).items()
        }

    def penalty(self, problem: Problem, weights: Weights) -> Float[Array, ""] | float:
        """`-log prior / N`, up to a constant."""
        if self.prior_std is None:
            return 0.0
        means = self.prior_mean(problem.posterior)
        squares = sum(jnp.sum((weights[name] - mean) ** 2) for name, mean in means.items())
        return squares / (2 * self.prior_std**2 * problem.size)

    @property
    def updates_state(self) -> bool:
        return self.on == "weights" and self.where is None

    def learning_rate(self, posterior: Posterior) -> float:
        """Adam's peak rate when the user gives no optimiser."""
        if sum(weight.size for weight in posterior.shared.values()) < LARGE_MODEL:
            return 1e-2
        in_full = self.updates_state or self.on == "weights"
        return 5e-5 if in_full and self.pretrained else 5e-4

    def optimizer(self, posterior: Posterior, steps: int) -> optax.GradientTransformation:
        import optax  # here, since predicting never needs it

        rate, warmup = self.learning_rate(posterior), steps // 20
        return optax.adam(optax.warmup_cosine_decay_schedule(0, rate, warmup, max(steps, 1)))

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[PyTree, PyTree]:
        return self.weights(problem.posterior), None

    def objective(
        self, problem: Problem, trainable: PyTree, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        nll, buffers = problem.nll(state.buffers | trainable, batch)
        return nll + self.penalty(problem, trainable), buffers

    def collect(self, problem: Problem, state: State) -> Posterior:
        return problem.posterior.updated(shared=state.trainable | state.buffers)


def in_float32(chosen: dict[str, nnx.Variable]) -> Weights:
    """The variables' values, as they are fitted."""
    return {name: jnp.asarray(v.get_value(), jnp.float32) for name, v in chosen.items()}


def stack(members: list[Weights]) -> Weights:
    """Members, on a new first axis."""
    return {name: jnp.stack([member[name] for member in members]) for name in members[0]}


def take(members: Weights, index: int | Int[Array, ""]) -> Weights:
    """One of the stacked members."""
    return {name: stacked[index] for name, stacked in members.items()}


def _named(model: nnx.Module, names: tuple[str, ...]) -> list[str]:
    return [path for path in modules(model) if path.rpartition(".")[2] in names]


@lru_cache(maxsize=64)
def _roles(method: Subspace, graph: Graph) -> dict[str, bool]:
    """The names of the fitted weights, each with whether it belongs to an adapter."""
    return {name: isinstance(v, ADAPTERS) for name, v in method.pick(graph.outline()).items()}
