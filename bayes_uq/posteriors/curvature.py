"""The Gauss-Newton matrix `Σ Jᵀ H J` of a data set, in blocks. No Jacobian is ever built.

Blocks are named for what they cover. `JOINT` is all the weights end to end, in `joint_order`, and
`TRANSPOSED` is the same for a head whose kernel is `[out, in]`. Any other name is a shape: that
block stacks one for each weight of the shape, taken as a matrix whose columns are the last axis.
"""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.projection import Projection
from bayes_uq.layers.sampling import signs
from bayes_uq.posteriors.batches import select_rows
from bayes_uq.posteriors.factors import Block, Factor, alone, diagonal, exact, probes, sketched
from bayes_uq.posteriors.features import head_features, layer_at
from bayes_uq.posteriors.likelihoods import Bernoulli, Categorical

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem

JOINT, TRANSPOSED = "joint", "transposed"
WIDE_HEAD = 4096  # outputs; beyond this the output factor, a vocabulary squared, keeps its diagonal
EXACT_OUTPUTS = {"full": 32, "kronecker": 4, "diagonal": 4}  # an example's; each is a backward pass
GRADIENT_ENTRIES = 2**27  # held at once, over the examples of a batch


def joint_order(weights: Weights) -> list[str]:
    """A kernel comes before its bias, which is then the last row of an `[in + 1, out]` matrix."""
    return sorted(weights, reverse=True)


def by_shape(weights: Weights) -> dict[str, list[str]]:
    """The weights that each stacked block covers. Stacking keeps the programs small."""
    groups: dict[str, list[str]] = {}
    for name in sorted(weights):
        groups.setdefault(str(weights[name].shape), []).append(name)
    return groups


def output_curvature(problem: Problem, outputs: Array, targets: Array) -> tuple[Array, Array]:
    """`d` and `u` of the Fisher matrix `H = diag(d) - u uᵀ` over the outputs' last axis."""
    loss, outputs = problem.loss, outputs.astype(jnp.float32)
    if isinstance(loss, Categorical):
        coins = jnp.zeros((*targets.shape, 2))  # on which only a skipped target costs nothing
        counted = loss.nll(coins, jnp.minimum(targets, 0), {}) > 0
        probabilities = jax.nn.softmax(outputs) * counted[..., None]
        return probabilities, probabilities
    if isinstance(loss, Bernoulli):
        return jax.nn.sigmoid(outputs) * jax.nn.sigmoid(-outputs), jnp.zeros_like(outputs)
    variances = loss.moments(outputs, problem.posterior.shared)[1]
    entries = [1 / variances]
    if loss.per_input:
        entries.append((jax.nn.sigmoid(jnp.split(outputs, 2, axis=-1)[1]) / variances) ** 2 / 2)
    return jnp.concatenate(entries, -1), jnp.zeros_like(outputs)


def head_blocks(
    problem: Problem, batches: Iterable[PyTree], path: str, structure: str
) -> tuple[dict[str, Block], float]:
    """A last layer's curvature, from its features alone, and the data's summed NLL."""
    sums = _total(
        _head_sums(problem, path, structure, head_features(problem, path, inputs), targets)
        for inputs, targets in batches
    )
    if structure == "kronecker":
        outputs = sums["outputs"] / max(sums["rows"], 1)
        columns = diagonal(outputs) if outputs.ndim == 1 else exact(outputs)
        block = {"rows": exact(sums["inputs"]), "columns": columns}
    else:
        block = alone(exact(sums["all"]) if structure == "full" else diagonal(sums["all"].ravel()))
    transposed = isinstance(layer_at(problem.posterior.graph.outline(), path), Projection)
    return {TRANSPOSED if transposed else JOINT: block}, float(sums["nll"])


@partial(jax.jit, static_argnums=(1, 2))
@jax.default_matmul_precision("highest")
def _head_sums(problem: Problem, path: str, structure: str, x: Array, targets: Array) -> Weights:
    head = layer_at(problem.posterior.module(), path)
    outputs = head(x)
    sums = {"nll": problem.loss.nll(outputs, targets, problem.posterior.shared).sum()}
    d, u = (a.reshape(-1, a.shape[-1]) for a in output_curvature(problem, outputs, targets))
    x = x.astype(jnp.float32).reshape(len(d), -1)
    x = x if head.bias is None else jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)
    if structure == "diagonal":
        return sums | {"all": (x**2).T @ (d - u**2)}
    if structure == "full":
        within = jnp.einsum("ni,nj,nc,cd->icjd", x, x, d, jnp.eye(d.shape[1]))
        outer = (x[:, :, None] * u[:, None, :]).reshape(len(x), -1)
        return sums | {"all": within.reshape(outer.shape[1], -1) - outer.T @ outer}
    counted = d.any(-1, keepdims=True)
    wide = d.shape[1] > WIDE_HEAD
    factor = (d - u**2).sum(0) if wide else jnp.diag(d.sum(0)) - u.T @ u
    return sums | {"inputs": (x * counted).T @ x, "outputs": factor, "rows": counted.sum()}


def gradient_blocks(
    problem: Problem, batches: Iterable[PyTree], structure: str, rank: int, key: PRNGKeyArray
) -> tuple[dict[str, Block], float]:
    """The curvature of any weights, from each example's gradients, and the data's summed NLL.

    With `D = Jᵀ v` and `E[v vᵀ] = H`, the curvature is `Σ E[D Dᵀ]`, including the terms between an
    example's tokens. A weight's Kronecker factors are its partial traces, `Σ D Dᵀ` and `Σ Dᵀ D` of
    `D` as a matrix, over `Σ |D|²`: exact whenever the block is a Kronecker product.
    """
    size = sum(weight.size for weight in problem.posterior.centre.values())
    limit = max(GRADIENT_ENTRIES // (size * EXACT_OUTPUTS[structure]), 1)
    sums = _total(
        _gradient_sums(problem, structure, rank, batch, real, jax.random.fold_in(key, number))
        for number, (batch, real) in enumerate(_even_chunks(batches, limit))
    )
    nll = float(sums.pop("nll"))
    if structure == "full":
        return {JOINT: alone(exact(sums[JOINT]))}, nll
    if structure == "diagonal":
        return {shape: alone(diagonal(squares)) for shape, squares in sums.items()}, nll

    def factor(gram: np.ndarray, trace: np.ndarray) -> Factor:
        return exact(gram) if gram.shape[-1] == gram.shape[-2] else sketched(gram, trace)

    blocks = {}
    for shape, (rows, columns, trace) in sums.items():
        scale = np.where(trace > 0, trace, 1)
        blocks[shape] = {
            "rows": factor(rows, trace),
            "columns": factor(columns / scale[:, None, None], trace / scale),
        }
    return blocks, nll


@partial(jax.jit, static_argnums=(1, 2))
def _gradient_sums(
    problem: Problem, structure: str, rank: int, batch: PyTree, real: Array, key: PRNGKeyArray
) -> dict[str, Any]:
    posterior, loss = problem.posterior, problem.loss

    def example(row: PyTree, real: Array, key: PRNGKeyArray) -> tuple[Array, Weights]:
        inputs, targets = jax.tree.map(lambda leaf: leaf[None], row)
        outputs, pull_back = jax.vjp(
            lambda weights: loss.outputs(posterior.module(weights), inputs), posterior.centre
        )
        d, u = output_curvature(problem, outputs, targets)
        z = _directions(key, outputs.shape, EXACT_OUTPUTS[structure]) * real
        roots = jnp.sqrt(d) * z - u * (jnp.sqrt(u) * z).sum(-1, keepdims=True)
        nll = loss.nll(outputs, targets, posterior.shared).sum() * real
        return nll, jax.vmap(pull_back)(roots.astype(outputs.dtype))[0]

    nll, gradients = jax.vmap(example)(batch, real, jax.random.split(key, len(real)))
    flat = {name: g.reshape(-1, posterior.centre[name].size) for name, g in gradients.items()}
    sums: dict[str, Any] = {"nll": nll.sum()}
    if structure == "full":
        joined = jnp.concatenate([flat[name] for name in joint_order(flat)], 1)
        return sums | {JOINT: jnp.matmul(joined.T, joined, precision="highest")}
    for shape, names in by_shape(posterior.centre).items():
        stacked = jnp.stack([flat[name] for name in names])
        if structure == "diagonal":
            sums[shape] = (stacked**2).sum(1)
            continue
        columns = math.prod(posterior.centre[names[0]].shape[-1:])
        matrices = stacked.reshape(*stacked.shape[:2], -1, columns)
        sums[shape] = _gram(matrices.mT, rank), _gram(matrices, rank), (stacked**2).sum((1, 2))
    return sums


def _directions(key: PRNGKeyArray, shape: tuple[int, ...], most: int) -> Float[Array, "passes ..."]:
    """Vectors whose outer products sum to the identity: exactly if few do, or else on average."""
    if (size := math.prod(shape)) <= most:
        return jnp.eye(size).reshape(size, *shape)
    # A sign for each position times one for each class is as uncorrelated as one for each entry.
    both = signs(key, (size // shape[-1] + shape[-1],))
    return jnp.outer(both[shape[-1] :], both[: shape[-1]]).reshape(1, *shape)


@jax.default_matmul_precision("highest")
def _gram(vectors: Float[Array, "stack examples other size"], rank: int) -> Array:
    """The sum of the vectors' outer products, or if it is wider than `rank` its sketch."""
    size = vectors.shape[-1]
    vectors = vectors.reshape(len(vectors), -1, size)
    return vectors.mT @ (vectors if size <= rank else vectors @ probes(size, rank))


def _even_chunks(batches: Iterable[PyTree], limit: int) -> Iterator[tuple[PyTree, np.ndarray]]:
    """Rows, and which are real. Short chunks are filled with repeats, so as not to compile anew."""
    rows = 0
    for batch in batches:
        length = len(batch[1])
        rows = rows or min(length, limit)
        for start in range(0, length, rows):
            index = np.arange(start, start + rows)
            yield select_rows(tuple(batch), index % length), (index < length).astype(np.float32)


def _total(parts: Iterator[PyTree]) -> PyTree:
    total = next(parts, None)
    if total is None:
        raise InputError(
            "Laplace needs the training data: call bq.finish(problem, state, batches)."
        )
    for part in parts:
        total = jax.block_until_ready(_add(total, part))
    total = to_host(total)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(total)):
        raise InputError("The loss is not finite. Check the inputs, and that labels are in range.")
    return total


@partial(jax.jit, donate_argnums=0)
def _add(total: PyTree, part: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, total, part)
