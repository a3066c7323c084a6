"""`init`, `step` and `finish`: training as pure functions, for any method and any loss."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_count
from bayes_uq.devices.memory import check_program
from bayes_uq.devices.mesh import DATA, MeshLike, along, constrain, localise, mesh_for
from bayes_uq.errors import InputError
from bayes_uq.layers.dropout import Noise
from bayes_uq.layers.graph import Weights, split, variables
from bayes_uq.layers.sampling import philox
from bayes_uq.layers.sharding import shard
from bayes_uq.posteriors.likelihoods import BY_NAME, Likelihood
from bayes_uq.posteriors.posterior import Posterior

Loss = Likelihood | str | Callable[[Any, PyTree], Float[Array, ""]]


class State(NamedTuple):
    """All that changes in training. With replicas, every array but `step` has them first.

    Attributes:
        trainable: What the optimiser moves.
        extra: Whatever else the method carries, such as running moments.
        buffers: The model's own state, such as batch statistics.
        step: How many steps have been taken.
    """

    trainable: PyTree
    optimizer: PyTree
    extra: PyTree
    buffers: Weights
    key: PRNGKeyArray
    step: Int[Array, ""]


REPLICA_AXES = State(0, 0, 0, 0, 0, None)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Optimizer:
    """An optax optimiser that equals any other with the same update, so `jit` compiles once."""

    digest: str
    transformation: optax.GradientTransformationExtraArgs = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Problem:
    """All that stays fixed in training. Frozen weights enter each step through it, as arguments.

    Attributes:
        size: `N`, the number of examples, or of target tokens, in the training set.
        steps: How many steps will be taken.
        mesh, accumulate, remat: See `fit`.
    """

    posterior: Posterior
    size: Float[Array, ""]
    loss: Any = field(metadata={"static": True})
    steps: int = field(metadata={"static": True})
    optimizer: Any = field(default=None, metadata={"static": True})
    mesh: Mesh | None = field(default=None, metadata={"static": True})
    accumulate: int = field(default=1, metadata={"static": True})
    remat: bool = field(default=False, metadata={"static": True})

    def model(self, weights: Weights) -> Any:
        """The model in training mode, with `weights` over the shared ones.

        Layers with an attribute `fitting` have it set. The model's own dropout stays off.
        """
        model = self.posterior.module(weights)
        modes = {"use_running_average": False} if self.posterior.method.updates_state else {}
        modes |= {"remat": True} if self.remat else {}
        model.set_attributes(fitting=True, **modes, raise_if_not_found=False)
        return model

    def score(self, model: Any, batch: PyTree, weights: Weights) -> Float[Array, ""]:
        """The mean negative log-likelihood of any model. `weights` holds the likelihood's own."""
        if isinstance(self.loss, Likelihood):
            return self.loss(model, batch, self.posterior.shared | weights)
        value = self.loss(model, batch)
        if jnp.shape(value) != ():
            raise InputError(f"The loss must be the batch's mean, not of shape {jnp.shape(value)}.")
        return jnp.asarray(value, jnp.float32)

    def nll(self, weights: Weights, batch: PyTree) -> tuple[Float[Array, ""], Weights]:
        """The mean negative log-likelihood in training mode, and the buffers after the batch."""
        model = self.model(weights)
        return self.score(model, batch, weights), self.buffers_of(model)

    def buffers_of(self, model: Any) -> Weights:
        """The buffers of a model that has been run."""
        before = self.buffers()
        after = split(model)[1] if before else {}
        return {name: after[name].astype(old.dtype) for name, old in before.items()}

    def buffers(self) -> Weights:
        """The state that the model updates itself, as it was before training."""
        posterior = self.posterior
        names = _buffer_names(posterior.graph) if posterior.method.updates_state else []
        centre = posterior.shared | posterior.centre if names else {}
        return {name: centre[name] for name in names}

    def gradient(
        self, objective: Callable[..., tuple[Array, Weights]], at: PyTree, batch: PyTree
    ) -> tuple[tuple[Float[Array, ""], Weights], PyTree]:
        """The value, buffers and gradient of `objective(at, batch)`, summed over its parts.

        Parts are weighted by their targets, so the sum is the whole batch's mean.
        """
        whole = partial(jax.value_and_grad(objective, has_aux=True), at)
        if self.accumulate == 1:
            return whole(batch)
        rows = len(jax.tree.leaves(batch)[0])
        count = next((n for n in range(self.accumulate, rows) if rows % n == 0), rows)
        # Every count-th row, so that each part is spread over the devices as the batch is.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        targets = jnp.ones(count)
        if isinstance(self.loss, Likelihood):
            targets = jnp.maximum(jax.vmap(self.loss.count)(parts[1]), 1e-9)

        def add(total: PyTree, item: tuple[PyTree, Array]) -> tuple[PyTree, Weights]:
            (value, buffers), gradient = whole(item[0])
            return optax.tree.add_scale(total, item[1], (value, gradient)), buffers

        zero = jnp.float32(0), optax.tree.zeros_like(at)
        (value, gradient), buffers = jax.lax.scan(add, zero, (parts, targets / targets.sum()))
        return (value, jax.tree.map(lambda each: each[-1], buffers)), gradient

    def spread(self, state: State, place: Callable[..., Array] = constrain) -> State:
        """The state on the mesh, with its replicas over `data`."""
        if self.mesh is None:
            return state
        model, stacked = self.posterior.graph.outline(), self.posterior.method.replicas is not None
        return shard(state, model, self.mesh, stacked=stacked, place=place)

    def deal(self, batch: PyTree, axis: int | None, place: Callable[..., Any] = constrain) -> Any:
        """A batch on the mesh. `data` spreads the rows, unless it spreads the replicas."""
        if self.mesh is None:
            return batch
        if (replicas := self.posterior.method.replicas) is None:
            return place(batch, self.mesh, data=0)
        rows = 0 if axis is None else 1
        return place(batch, self.mesh, data=axis if along(self.mesh, DATA, replicas) else rows)

    def descend(
        self, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""], PyTree]:
        """One step of the optimiser on the method's objective, with the loss and its gradient."""

        def objective(trainable: PyTree, batch: PyTree) -> tuple[Array, Weights]:
            return self.posterior.method.objective(self, trainable, state, batch, key)

        (loss, buffers), gradient = self.gradient(objective, state.trainable, batch)
        updates, optimizer = self.optimizer.transformation.update(
            gradient,
            state.optimizer,
            state.trainable,
            value=loss,
            grad=gradient,
            value_fn=lambda trainable: objective(trainable, batch)[0],
        )
        trainable = optax.apply_updates(state.trainable, updates)
        state = state._replace(trainable=trainable, optimizer=optimizer, buffers=buffers)
        return state, loss, gradient


def resolve_loss(loss: Loss) -> Any:
    """A likelihood from its name; anything else as it is."""
    if isinstance(loss, str) and loss in BY_NAME:
        return BY_NAME[loss]()
    if not callable(loss) or loss in BY_NAME.values():
        raise InputError(
            f"The likelihood must be one of {', '.join(BY_NAME)}, by name or called as in "
            f"bq.categorical(), or a function loss(model, batch); not {loss!r}."
        )
    return loss


def init(
    posterior: Posterior,
    loss: Loss,
    *,
    size: float,
    steps: int,
    key: PRNGKeyArray,
    optimizer: optax.GradientTransformation | None = None,
    mesh: MeshLike = None,
    accumulate: int = 1,
    remat: bool = False,
) -> tuple[Problem, State]:
    """Set up a training loop of your own. `fit` is the usual one, and explains the rest.

    Args:
        loss: A likelihood, or `loss(model, batch)` giving a batch's mean negative log-likelihood.
        size: How many of the things that this mean runs over are in the whole training set.
        steps: How many steps will be taken, which schedules and samplers need to know.

    Examples:
        >>> import bayes_uq as bq
        >>> posterior = bq.wrap(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), bq.deep_ensemble(2))
        >>> loss = lambda model, x: jnp.mean((model(x) - 3) ** 2)
        >>> problem, state = bq.init(
        ...     posterior, loss, size=1, steps=1, key=jax.random.key(0), optimizer=optax.sgd(0.25)
        ... )
        >>> state, _ = bq.step(problem, state, jnp.ones((1, 1)))
        >>> print(f"{bq.finish(problem, state)(jnp.ones(1))[0]:.2f}")
        3.00
    """
    if not isinstance(posterior, Posterior):
        raise InputError("Training takes a posterior. Make one with bq.wrap(model, method).")
    if not size > 0 or steps < 0:
        raise InputError(f"There is nothing to fit with {size} targets and {steps} steps.")
    check_count("accumulate", accumulate, 1)
    if remat and not any(hasattr(m, "remat") for _, m in nnx.iter_modules(posterior.module())):
        raise InputError("remat is for this library's models. In your own, use nnx.remat.")
    loss = resolve_loss(loss)
    if isinstance(loss, Likelihood):
        new = {name: w for name, w in loss.initial().items() if name not in posterior.shared}
        posterior = replace(posterior.updated(shared=new), likelihood=loss)
    posterior = posterior.on(mesh := mesh_for(posterior.shared, mesh))
    problem = Problem(posterior, jnp.float32(size), loss, steps, None, mesh, accumulate, remat)
    key = philox(key)
    chosen = posterior.method.optimizer(posterior, steps) if optimizer is None else optimizer
    trainable, _ = _start.eval_shape(problem, key, 0)
    problem = replace(problem, optimizer=_identify(chosen, trainable))
    remedy = "Train adapters or fewer members, or use a mesh such as model=4."
    check_program(partial(_first_state.lower, problem, key), "The optimiser's state", remedy)
    return problem, _first_state(problem, key)


@jax.jit
def step(problem: Problem, state: State, batch: PyTree) -> tuple[State, Float[Array, ""]]:
    """One step on one batch, and the loss before it, averaged over any replicas."""
    return advance(problem, state, batch, batch_axis=None)


def finish(problem: Problem, state: State, batches: Iterable[PyTree] = ()) -> Posterior:
    """The fitted posterior. Methods that end with a pass over the data need its `batches`."""
    method = problem.posterior.method
    problem, state = localise((problem, state))  # each process gets all the members
    key = jax.random.fold_in(state.key.reshape(-1)[0], problem.steps + 1)
    return method.finish(problem, method.collect(problem, state), batches, key)


def advance(
    problem: Problem, state: State, batch: PyTree, *, batch_axis: int | None
) -> tuple[State, Float[Array, ""]]:
    """`step`, where with `batch_axis=0` each replica has a batch of its own."""
    method = problem.posterior.method

    def update(state: State, batch: PyTree) -> tuple[State, Array]:
        return method.update(problem, state, batch, jax.random.fold_in(state.key, state.step))

    if method.replicas is not None:
        update = jax.vmap(update, (REPLICA_AXES, batch_axis), (REPLICA_AXES, 0))
    state, loss = update(state, problem.deal(batch, batch_axis))
    return problem.spread(state._replace(step=state.step + 1)), loss.mean()


@jax.jit
def _start(problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]) -> tuple[PyTree, PyTree]:
    return problem.posterior.method.start(problem, key, replica)


@jax.jit
def _first_state(problem: Problem, key: PRNGKeyArray) -> State:
    def first(replica: Int[Array, ""]) -> State:
        start_key, step_key = jax.random.split(jax.random.fold_in(key, replica))
        trainable, extra = problem.posterior.method.start(problem, start_key, replica)
        optimizer = problem.optimizer.transformation.init(trainable)
        return State(trainable, optimizer, extra, problem.buffers(), step_key, jnp.int32(0))

    replicas = problem.posterior.method.replicas
    if replicas is None:
        return problem.spread(first(jnp.int32(0)))
    return problem.spread(jax.vmap(first, out_axes=REPLICA_AXES)(jnp.arange(replicas)))


def _identify(optimizer: optax.GradientTransformation, trainable: PyTree) -> Optimizer:
    """Each `optax.adam(...)` is a new closure, so optimisers are told apart by their program."""
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"The optimizer must be like optax.adam(1e-3), not {optimizer!r}.")
    optimizer = optax.with_extra_args_support(optimizer)

    def program(trainable: PyTree, state: PyTree, value: Array) -> PyTree:
        update = partial(optimizer.update, value=value, grad=trainable, value_fn=optax.tree.sum)
        return optimizer.init(trainable), update(trainable, state, trainable)

    # Without shardings, so that a run can resume on other devices.
    trainable = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trainable)
    state = jax.eval_shape(optimizer.init, trainable)
    text = jax.jit(program).lower(trainable, state, jnp.float32(0)).as_text()
    return Optimizer(hashlib.sha256(text.encode()).hexdigest(), optimizer)


@lru_cache(maxsize=64)
def _buffer_names(graph: Any) -> list[str]:
    fixed = (nnx.Param, nnx.RngState, Noise)
    return [name for name, v in variables(graph.outline()).items() if not isinstance(v, fixed)]
