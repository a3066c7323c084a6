"""The one interface to every method: `wrap` a model, then `predict` with its members."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Graph, Weights, split

DEFAULT_MEMBERS = 8


class Method(ABC):
    """Where a posterior's randomness lives and how it is drawn. Frozen dataclasses of settings.

    A member is the few arrays, by dotted path, in which it differs from the shared weights.
    """

    @abstractmethod
    def attach(self, model: nnx.Module, key: PRNGKeyArray | None) -> tuple[nnx.Module, PyTree]:
        """The model with this method's layers, their noise off, and the method's `params`."""

    @abstractmethod
    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        """Member number `index`. It depends on nothing but these arguments."""

    def centre(self, params: PyTree) -> Weights:
        """The member that gives a point prediction."""
        return {}

    def size(self, params: PyTree) -> int | None:
        """How many members there are, or `None` if any number can be drawn."""
        return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """A distribution over models. A pytree, so it passes through `jit`, `vmap` and `grad`.

    Attributes:
        shared: The weights that all members have in common, held once.
        params: What describes the distribution: rates, means and scales, or stored members.
    """

    shared: Weights
    params: PyTree
    graph: Graph = field(metadata={"static": True})
    method: Method = field(metadata={"static": True})

    @property
    def centre(self) -> Weights:
        """The member with the noise off."""
        return self.method.centre(self.params)

    def draw(self, key: PRNGKeyArray, index: int | Int[Array, ""]) -> Weights:
        """Member number `index` of the family that `key` names."""
        return self.method.draw(self.params, key, jnp.asarray(index))

    def draw_members(self, key: PRNGKeyArray, members: int | None = None) -> Weights:
        """The first `members` members, stacked on a new first axis."""
        size = self.method.size(self.params)
        members = (size or DEFAULT_MEMBERS) if members is None else members
        if members < 1:
            raise InputError(
                f"members={members} gives nothing to predict with. For a point prediction, "
                "call the posterior itself: posterior(x)."
            )
        if size is not None and members > size:
            raise InputError(f"This posterior has {size} members, so {members} cannot be drawn.")
        return _draw_members(self.method, members, self.params, key)

    def module(self, member: Weights | None = None) -> Any:
        """A member, by default the centre, as an ordinary NNX model."""
        return self.graph.merge(self.shared | (self.centre if member is None else member))

    def apply(self, member: Weights, *inputs: Any, **options: Any) -> PyTree:
        """One member's output."""
        return self.module(member)(*inputs, **options)

    def __call__(self, *inputs: Any, **options: Any) -> PyTree:
        """The centre's output: a point prediction, which needs no key."""
        return self.apply(self.centre, *inputs, **options)

    def __repr__(self) -> str:
        return f"Posterior({self.method!r})"


def wrap(model: nnx.Module, method: Method, *, key: PRNGKeyArray | None = None) -> Posterior:
    """Make a posterior over any NNX model. The model is left as it was, and no weight is copied.

    `key` is for methods that add randomly initialised weights.

    Example:
        >>> import bayes_uq as bq
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> posterior = bq.wrap(model, bq.mc_dropout(rate=0.5))
        >>> bq.predict(posterior, jnp.ones((5, 2)), key=jax.random.key(0), members=4).shape
        (4, 5, 3)
    """
    if not isinstance(model, nnx.Module):
        raise InputError(f"wrap takes a flax.nnx.Module, not a {type(model).__name__}.")
    model = nnx.clone(model)
    model.eval()  # else the model's own dropout and batch statistics would add noise of their own
    wrapped, params = method.attach(model, key)
    graph, shared = split(wrapped)
    return Posterior(shared, params, graph, method)


def predict(
    posterior: Posterior,
    *inputs: Any,
    key: PRNGKeyArray,
    members: int | None = None,
    **options: Any,
) -> PyTree:
    """Every member's output, stacked on a new first axis.

    One key gives the same members for any input, batch size and number of members. Layers below
    the first wrapped one run once. `members` defaults to all of an ensemble's, and otherwise to 8.
    Inputs and keyword options go to the model; those that are not arrays are compile-time values.
    """
    leaves, layout = jax.tree.flatten((inputs, options))
    arrays = [leaf if hasattr(leaf, "shape") else None for leaf in leaves]
    constants = tuple(None if hasattr(leaf, "shape") else leaf for leaf in leaves)
    return _predict(posterior, posterior.draw_members(key, members), arrays, layout, constants)


@partial(jax.jit, static_argnums=(0, 1))
def _draw_members(method: Method, members: int, params: PyTree, key: PRNGKeyArray) -> Weights:
    return jax.vmap(partial(method.draw, params, key))(jnp.arange(members))


@partial(jax.jit, static_argnums=(3, 4))
def _predict(
    posterior: Posterior, members: Weights, arrays: list, layout: Any, constants: tuple
) -> PyTree:
    leaves = [c if a is None else a for a, c in zip(arrays, constants, strict=True)]
    inputs, options = layout.unflatten(leaves)
    return jax.vmap(lambda member: posterior.apply(member, *inputs, **options))(members)
