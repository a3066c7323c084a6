"""Symmetric matrices by their eigenvalues, and Gaussians whose precision is built from them.

A factor is a dictionary. With `values` alone it is diagonal. A `basis` holds eigenvectors as
columns; if they are fewer than its rows, all other directions have the eigenvalue `rest`.
A block is the Kronecker product of two factors, `rows` and `columns`, over a matrix of weights.
Every array may have a leading axis, which stacks the blocks of equally shaped weights.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

Factor = dict[str, Array]
Block = dict[str, Factor]


def diagonal(values: Float[ArrayLike, "*stack size"]) -> Factor:
    """A diagonal matrix."""
    return {"values": jnp.asarray(np.maximum(values, 0), jnp.float32)}


def exact(matrix: Float[ArrayLike, "*stack size size"]) -> Factor:
    """A positive semi-definite matrix."""
    values, basis = np.linalg.eigh(np.asarray(matrix, float))
    return diagonal(values) | {"basis": jnp.asarray(basis, jnp.float32)}


def probes(size: int, rank: int) -> Float[np.ndarray, "size rank"]:
    """The fixed orthonormal directions in which a matrix is sketched."""
    return np.linalg.qr(np.random.default_rng(0).standard_normal((size, rank)))[0]


def sketched(
    sketch: Float[ArrayLike, "*stack size rank"], trace: Float[ArrayLike, "*stack"]
) -> Factor:
    """A matrix from its product with `probes` (Nyström), plus the trace that this misses.

    The remainder is spread evenly. Dropping it would leave most directions at the prior's variance.
    """
    sketch = np.asarray(sketch, float)
    size, rank = sketch.shape[-2:]
    core = probes(size, rank).T @ sketch
    scales, turn = np.linalg.eigh((core + core.mT) / 2)
    usable = scales > 1e-6 * scales[..., -1:]  # below this is float32's rounding
    root = sketch @ (turn * (usable / np.sqrt(np.where(usable, scales, 1)))[..., None, :])
    basis, singular, _ = np.linalg.svd(root, full_matrices=False)
    rest = np.maximum(np.asarray(trace) - (singular**2).sum(-1), 0)[..., None] / size
    extra = {"basis": jnp.asarray(basis, jnp.float32), "rest": jnp.asarray(rest, jnp.float32)}
    return diagonal(singular**2 + rest) | extra


def alone(factor: Factor) -> Block:
    """The block of one factor, over a column of weights."""
    return {"rows": factor, "columns": diagonal(np.ones((*factor["values"].shape[:-1], 1)))}


def spectrum(block: Block) -> tuple[Float[np.ndarray, " values"], Float[np.ndarray, " values"]]:
    """A block's eigenvalues, and how many times each occurs."""

    def side(factor: Factor) -> tuple[np.ndarray, np.ndarray]:
        values = np.asarray(factor["values"])
        counts = np.ones(values.shape[-1], np.float32)
        if "rest" not in factor:
            return values, counts
        missing = np.float64(factor["basis"].shape[-2] - len(counts))
        return np.concatenate([values, factor["rest"]], -1), np.append(counts, missing)

    (rows, row_counts), (columns, column_counts) = side(block["rows"]), side(block["columns"])
    values = rows[..., :, None] * columns[..., None, :]
    counts = np.broadcast_to(np.outer(row_counts, column_counts), values.shape)
    return values.ravel(), counts.ravel()


def deviations(block: Block, precision: Float[Array, ""]) -> Float[Array, "*stack rows columns"]:
    """The deviation of each coordinate that `rotate` takes, for the precision `block + τ I`."""

    def side(factor: Factor) -> Array:
        if "rest" not in factor:
            return factor["values"]
        rest = jnp.broadcast_to(factor["rest"], factor["basis"].shape[:-1])
        return jnp.concatenate([factor["values"], rest], -1)

    rows, columns = side(block["rows"]), side(block["columns"])
    return (rows[..., :, None] * columns[..., None, :] + precision) ** -0.5


def rotate(block: PyTree, coordinates: Float[Array, "*stack rows columns"]) -> Array:
    """From independent coordinates to a matrix of weights."""

    def side(factor: Factor, z: Array) -> Array:
        if "basis" not in factor:
            return z
        basis = factor["basis"]
        if "rest" not in factor:
            return jnp.matmul(basis, z, precision="highest")
        along, across = jnp.split(z, [basis.shape[-1]], axis=-2)
        along -= jnp.matmul(basis.mT, across, precision="highest")
        return across + jnp.matmul(basis, along, precision="highest")

    return side(block["columns"], side(block["rows"], coordinates).mT).mT
