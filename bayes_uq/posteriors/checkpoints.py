"""A training run's state in one safetensors file, from which only the same run resumes."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from bayes_uq.devices.hosts import on_first
from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.posteriors.batches import Arrays, Stream
from bayes_uq.posteriors.encoding import encode
from bayes_uq.posteriors.saving import base_identity, digest, read_arrays, to_bytes
from bayes_uq.posteriors.training import Problem, State
from bayes_uq.records.atomic import refuse_special_file, write_atomically

_START = "starting point"


class Checkpoint:
    """The file of the run that begins with `first`."""

    def __init__(
        self, path: str | Path, problem: Problem, first: State, batches: Arrays | Stream
    ) -> None:
        self.path = Path(path)
        refuse_special_file(self.path)
        arrays = isinstance(batches, Arrays)
        self.run = {
            "method": json.dumps(encode(problem.posterior.method)),
            "likelihood": json.dumps(encode(problem.loss)),
            "model": json.dumps(base_identity(problem.posterior)),
            "steps": str(problem.steps),
            "optimizer": problem.optimizer.digest,
            "key": digest([jax.random.key_data(first.key)]),
            _START: json.dumps(_sample(_raw(first._replace(optimizer=None)))),
            "size": str(problem.size),
            "data": digest(_given(batches.data)) if arrays else "",  # type: ignore[union-attr]
            "batch size": str(getattr(batches, "batch_size", "")),
        }

    def resume(self, first: State) -> State:
        """The saved state, or a copy of the first if none is saved."""
        if not on_first(self.path.exists):
            self.write(first)  # a path that cannot be written fails now, not after an hour
        try:
            arrays, run = read_arrays(self.path)
        except InputError as error:
            raise InputError(f"{error} Delete it to start again.") from None
        if changed := [name for name in self.run if not _same(name, run, self.run)]:
            raise InputError(
                f"{self.path} is not a checkpoint of this run: it differs in {', '.join(changed)}. "
                "Delete it to start again, or give another path."
            )
        if digest(arrays[number] for number in sorted(arrays, key=int)) != run.get("checksum"):
            raise InputError(f"{self.path} is damaged. Delete it to start again.")
        leaves, layout = jax.tree.flatten(first)
        restored = [
            jax.random.wrap_key_data(arrays[str(number)], impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else arrays[str(number)]
            for number, leaf in enumerate(leaves)
        ]
        return jax.tree.unflatten(layout, restored)

    def write(self, state: State) -> None:
        """Replace the file, atomically."""
        arrays = {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(_raw(state)))}
        contents = to_bytes(arrays, self.run | {"checksum": digest(arrays.values())})
        on_first(lambda: write_atomically(self.path, contents))


def _sample(state: State) -> list[float]:
    """A few values of each array. A digest would change with the rounding of another mesh."""
    arrays = (np.ravel(to_host(leaf)) for leaf in jax.tree.leaves(state))
    return [float(value) for array in arrays for value in array[:: len(array) // 8 + 1]]


def _same(name: str, saved: dict[str, str], run: dict[str, str]) -> bool:
    if name != _START or name not in saved:
        return saved.get(name) == run[name]
    old, new = json.loads(saved[name]), json.loads(run[name])
    return len(old) == len(new) and np.allclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True)


def _given(data: PyTree) -> list[jax.Array]:
    """The data's arrays, but for a decoder's `hidden` states, whose rounding varies."""
    leaves = jax.tree.leaves_with_path(data)
    return [leaf for path, leaf in leaves if jax.tree_util.GetAttrKey("hidden") not in path]


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(state: State) -> State:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, state)
