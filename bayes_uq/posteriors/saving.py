"""A posterior on disk: its settings in JSON, and in safetensors what differs from its base."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx, traverse_util
from safetensors import SafetensorError, safe_open

from bayes_uq.devices.hosts import on_first
from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.posteriors import methods
from bayes_uq.posteriors.encoding import decode, encode
from bayes_uq.posteriors.posterior import Posterior, wrap
from bayes_uq.records.atomic import explain_write_errors, write_atomically

FORMAT, VERSION = "bayes-uq posterior", 1
MANIFEST = "posterior.json"
WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp")


def save_posterior(
    posterior: Posterior, folder: str | Path, *, metadata: dict[str, Any] | None = None
) -> None:
    """Write a posterior to a new or empty folder, or over a saved one. The base model is not saved.

    A reader finds the old posterior or the new, whenever the writer is killed. `metadata` is any
    JSON of yours, which `posterior_info` gives back.
    """
    on_first(partial(check_destination, folder))
    if (method := encode(posterior.method))["type"] not in methods.NAMES:
        raise InputError(
            f"{type(posterior.method).__name__} cannot be saved, since loading runs no code but "
            "this library's. Move it to a file in bayes_uq/posteriors/methods."
        )
    tree = {"shared": {name: posterior.shared[name] for name in posterior.own}}
    flat = traverse_util.flatten_dict(tree | {"params": posterior.params}, keep_empty_nodes=True)
    empty = [path for path, leaf in flat.items() if leaf is traverse_util.empty_node]
    data = to_bytes({json.dumps(path): leaf for path, leaf in flat.items() if path not in empty})
    weights = _weights_name(data)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "base": base_identity(posterior),
        "method": method,
        "likelihood": encode(posterior.likelihood),
        "weights": weights,
        "empty": empty,
        "metadata": metadata or {},
    }
    try:
        text = json.dumps(manifest, indent=2, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"The metadata must be plain JSON: {error}.") from None
    on_first(partial(_write, Path(folder), weights, data, text))


def _weights_name(data: bytes) -> str:
    return f"weights-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"


def _write(folder: Path, weights: str, data: bytes, text: str) -> None:
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / weights, data)
        write_atomically(folder / MANIFEST, text.encode())  # the one moment at which it changes
        for path in folder.iterdir():
            if WEIGHTS.fullmatch(path.name) and path.name != weights:
                path.unlink()


def check_destination(folder: str | Path) -> None:
    """Refuse a path that holds anything but a saved posterior, or the remains of saving one."""
    folder = Path(folder)
    if (folder / MANIFEST).exists():
        posterior_info(folder)
    elif folder.exists() and not (
        folder.is_dir()
        and all(WEIGHTS.fullmatch(p.name) or TEMPORARY.fullmatch(p.name) for p in folder.iterdir())
    ):
        raise InputError(f"{folder} exists and is not a saved posterior. Give a new folder.")


def posterior_info(folder: str | Path) -> dict[str, Any]:
    """A saved posterior's JSON: `base` (with its `name`), `method`, `likelihood` and `metadata`."""
    try:
        manifest = json.loads((Path(folder) / MANIFEST).read_bytes())
    except OSError, ValueError, RecursionError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{folder} is not a saved posterior: it has no valid {MANIFEST}.")
    if manifest.get("version") != VERSION:
        raise InputError(
            f"{folder} has format version {manifest.get('version')!r}, and this bayes-uq reads "
            f"version {VERSION}. Upgrade bayes-uq."
        )
    return manifest


def saved_digest(folder: str | Path) -> str:
    """Names a saved posterior among a run's settings. Its JSON holds the digest of its weights."""
    return hashlib.sha256(json.dumps(posterior_info(folder), sort_keys=True).encode()).hexdigest()


def load_posterior(folder: str | Path, model: nnx.Module) -> Posterior:
    """A saved posterior, on the model that was given to `wrap`. Any other model is refused."""
    folder, manifest = Path(folder), posterior_info(folder)
    try:
        method, likelihood = decode(manifest["method"]), decode(manifest["likelihood"])
        saved, path = dict(manifest["base"]), folder / Path(manifest["weights"]).name
        flat = {tuple(json.loads(name)): array for name, array in read_arrays(path)[0].items()}
        if _weights_name(path.read_bytes()) != path.name:
            raise InputError(f"{path} is damaged: it differs from what was saved. Restore it.")
        flat |= {tuple(empty): traverse_util.empty_node for empty in manifest["empty"]}
        tree = traverse_util.unflatten_dict(flat)
        shared, params = tree["shared"], tree["params"]
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{folder} is damaged or from a newer bayes-uq ({error!r}).") from None
    posterior = wrap(model, method)
    fits = _outline(posterior) == saved.get("outline")
    posterior = replace(posterior.updated(shared=shared, params=params), likelihood=likelihood)
    if not fits or base_identity(posterior)["fingerprint"] != saved.get("fingerprint"):
        name = "another model" if saved.get("name") is None else repr(saved["name"])
        raise InputError(
            f"{folder} was fitted on {name}, and this model's {'weights' if fits else 'layers'} "
            "differ from it. Load it on the model that it was fitted on."
        )
    return posterior


def base_identity(posterior: Posterior) -> dict[str, str | None]:
    """The base model's name, and digests of its shapes and of the weights that members rely on."""
    model = posterior.module()
    name, fingerprint = getattr(model, "name", None), getattr(model, "fingerprint", None)
    if not isinstance(fingerprint, str):
        used = set(posterior.graph.names) - posterior.own - set(posterior.centre)
        weights = (posterior.shared[name] for name in sorted(used))
        fingerprint = digest(w for w in weights if jnp.issubdtype(w.dtype, jnp.floating))
    name = name if isinstance(name, str) else None
    return {"name": name, "fingerprint": fingerprint, "outline": _outline(posterior)}


def _outline(posterior: Posterior) -> str:
    shapes = [(name, posterior.shared[name].shape) for name in sorted(posterior.graph.names)]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def digest(arrays: Iterable[Any]) -> str:
    """SHA-256 of the arrays' contents."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.asarray(to_host(array)).tobytes())
    return total.hexdigest()


def to_bytes(arrays: Weights, metadata: dict[str, str] | None = None) -> bytes:
    """A safetensors file's contents."""
    dense = {name: np.asarray(to_host(array), order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(dense, metadata)


def read_arrays(path: Path) -> tuple[Weights, dict[str, str]]:
    """A safetensors file's arrays and metadata."""
    try:
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            return {name: jnp.array(file.get_tensor(name)) for name in names}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read as safetensors ({error}).") from None
