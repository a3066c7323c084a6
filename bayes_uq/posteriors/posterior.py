"""The one interface to every method: `wrap` a model, then `predict` with its members."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from bayes_uq.devices.mesh import DATA, MeshLike, along, constrain, make_mesh, mesh_of
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Graph, Weights, split
from bayes_uq.layers.product import use_product
from bayes_uq.layers.select import Paths
from bayes_uq.layers.sharding import shard
from bayes_uq.posteriors.likelihoods import Likelihood, run_model
from bayes_uq.posteriors.members import map_members
from bayes_uq.posteriors.method import Method

DEFAULT_MEMBERS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """A distribution over models. A pytree, so it passes through `jit`, `vmap` and `grad`.

    Attributes:
        shared: The weights that all members have in common, held once.
        params: What describes the distribution: rates, means and scales, or stored members.
            Nested dictionaries of arrays.
        own: The names in `shared` whose arrays are not the base model's: added or trained.
        likelihood: What it was last fitted with.
    """

    shared: Weights
    params: PyTree
    graph: Graph = field(metadata={"static": True})
    method: Method = field(metadata={"static": True})
    own: frozenset[str] = field(default=frozenset(), metadata={"static": True})
    likelihood: Likelihood | None = field(default=None, metadata={"static": True})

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
        """One member's output; if the method is `linearised`, to first order about the centre."""
        if not self.method.linearised:
            return run_model(self.module(member), *inputs, **options)
        centre = self.shared | self.centre
        at = {name: centre[name] for name in member}
        along = {name: (member[name] - at[name]).astype(at[name].dtype) for name in member}
        output, change = jax.jvp(
            lambda w: run_model(self.module(centre | w), *inputs, **options), (at,), (along,)
        )
        return jax.tree.map(jnp.add, output, change)

    def __call__(self, *inputs: Any, **options: Any) -> PyTree:
        """The centre's output: a point prediction, which needs no key."""
        return run_model(self.module(), *inputs, **options)

    def updated(self, *, shared: Weights | None = None, params: PyTree = None) -> Posterior:
        """A copy with some of the shared weights overridden, or with new `params`."""
        return replace(
            self,
            shared=self.shared | (shared or {}),
            own=self.own.union(shared or {}),
            params=self.params if params is None else params,
        )

    def on(self, mesh: Mesh | None) -> Posterior:
        """A copy on a mesh, with its weights split over `model`."""
        if mesh is None:
            return self
        shared, params = shard((self.shared, self.params), self.graph.outline(), mesh)
        return replace(self, shared=shared, params=params)

    def diagnostics(self) -> dict[str, float]:
        """The method's own figures on how well it was fitted, such as R-hat."""
        return self.method.diagnostics(self.params)

    def __repr__(self) -> str:
        return f"Posterior({self.method!r})"


def wrap(model: nnx.Module, method: Method, *, key: PRNGKeyArray | None = None) -> Posterior:
    """Make a posterior over any NNX model. The model is left as it was, and no weight is copied.

    `key` is for methods that add randomly initialised weights; by default it is `key(0)`.

    Examples:
        >>> import bayes_uq as bq
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> posterior = bq.wrap(model, bq.mc_dropout(rate=0.5))
        >>> bq.predict(posterior, jnp.ones((5, 2)), key=jax.random.key(0), members=4).shape
        (4, 5, 3)
    """
    if not isinstance(model, nnx.Module):
        raise InputError(f"wrap takes a flax.nnx.Module, not a {type(model).__name__}.")
    if not isinstance(method, Method):
        raise InputError(f"wrap takes a method, such as bq.mc_dropout(), not {method!r}.")
    base = {id(array) for array in jax.tree.leaves(nnx.state(model))}
    model = nnx.clone(model)
    model.eval()  # else the model's own dropout and batch statistics would add noise of their own
    use_product(model)
    wrapped, params, method = _attach(model, method, jax.random.key(0) if key is None else key)
    graph, shared = split(wrapped)
    own = frozenset(name for name, array in shared.items() if id(array) not in base)
    return Posterior(shared, params, graph, method, own)


def _attach(model: nnx.Module, method: Any, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree, Method]:
    """Attach, and swap a function given as `where` for the paths it picked, which can be saved."""
    where = getattr(method, "where", None)
    if not callable(where):
        return *method.attach(model, key), method
    picked = set()

    def record(path: str, layer: nnx.Module) -> bool:
        if where(path, layer):
            picked.add(path)
        return path in picked

    wrapped, params = replace(method, where=record).attach(model, key)
    return wrapped, params, replace(method, where=Paths(tuple(sorted(picked))))


def predict(
    posterior: Posterior,
    *inputs: Any,
    key: PRNGKeyArray,
    members: int | None = None,
    mesh: MeshLike = None,
    **options: Any,
) -> PyTree:
    """Every member's output, stacked on a new first axis.

    One key gives the same members for any input, batch size and number of members. Layers below
    the first wrapped one run once. `members` defaults to all of an ensemble's, and otherwise to 8.
    Inputs and keyword options go to the model; those that are not arrays are compile-time values.
    It runs on the devices that hold the weights, unless a `mesh` such as "data=2,model=2" is given.
    """
    posterior = posterior if mesh is None else posterior.on(make_mesh(mesh))
    leaves, layout = jax.tree.flatten((inputs, options))
    arrays = [leaf if hasattr(leaf, "shape") else None for leaf in leaves]
    constants = tuple(None if hasattr(leaf, "shape") else leaf for leaf in leaves)
    drawn, mesh = posterior.draw_members(key, members), mesh_of(posterior.shared)
    return _predict(posterior, drawn, arrays, layout, constants, mesh)


@partial(jax.jit, static_argnums=(0, 1))
def _draw_members(method: Method, members: int, params: PyTree, key: PRNGKeyArray) -> Weights:
    return jax.vmap(partial(method.draw, params, key))(jnp.arange(members))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _predict(
    posterior: Posterior,
    members: Weights,
    arrays: list,
    layout: Any,
    constants: tuple,
    mesh: Mesh | None,
) -> PyTree:
    if mesh is not None:  # `data` spreads the members if it can, and else the rows
        members = shard(members, posterior.graph.outline(), mesh, stacked=True, place=constrain)
        if not along(mesh, DATA, len(jax.tree.leaves(members)[0])):
            arrays = constrain(arrays, mesh, data=0)
    leaves = [c if a is None else a for a, c in zip(arrays, constants, strict=True)]
    inputs, options = layout.unflatten(leaves)

    def output(member: Weights) -> PyTree:
        return posterior.apply(member, *inputs, **options)

    on_cpu = mesh is None and jax.default_backend() == "cpu"
    return map_members(output, members) if on_cpu else jax.vmap(output)(members)
