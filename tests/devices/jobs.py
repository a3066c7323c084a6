"""What test_meshes.py runs in processes of their own, since JAX fixes its devices as it starts.

`hosts` runs as two processes of two devices, and is killed in its last job. `devices` then runs as
one process of four, takes that job up, and also gives the results of a single device.
"""

import json
import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from flax import nnx

import bayes_uq as bq
from bayes_uq.cli.main import main
from bayes_uq.devices.memory import bytes_per_device
from bayes_uq.devices.mesh import to_host
from bayes_uq.generation import stack
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.requests import Continuation, Request
from bayes_uq.generation.sizes import ACCELERATOR
from bayes_uq.posteriors.checkpoints import Checkpoint

MODEL, NLI = "tests/data/checkpoints/smollm2", "tests/data/checkpoints/deberta-v3"
ONE, SQUARE, WIDE = "data=1", "data=2,model=2", "model=4"  # the model has 2 key-value heads
TARGETS = ["cuda", "tpu"]
QUESTIONS = [{"question": q, "answers": [q[:2]]} for q in ("Who?", "Why?", "How so?", "If", "When")]
METHODS = {
    "mc_dropout": lambda: bq.mc_dropout(0.3),
    "deep_ensemble": lambda: bq.deep_ensemble(2, pretrained=False),
    "batch_ensemble": lambda: bq.batch_ensemble(2),
    "swag": lambda: bq.swag(iterates=3, columns=2),
    "variational": lambda: bq.variational(),
    "ivon": lambda: bq.ivon(),
    "laplace": lambda: bq.laplace(on="weights", structure="diagonal", prior_std=1.0),
    "sghmc": lambda: bq.mcmc(chains=2, draws=2),
    "nuts": lambda: bq.mcmc("nuts", chains=2, draws=4, warmup=4),
    "deep_gp": lambda: bq.deep_gp(inducing=4, width=2),
    "sngp": lambda: bq.sngp(features=8),
    "tfb": lambda: bq.tfb(rounds=1),
}


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(4, 8, use_bias=False, rngs=rngs)  # each array takes time to compile
        self.head = nnx.Linear(8, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(jax.nn.tanh(self.body(x)))


def fit_and_predict(name, mesh, **options):
    random, key = np.random.default_rng(0), jax.random.key(0)
    x, y = random.normal(size=(64, 4)).astype(np.float32), random.integers(4, size=64)
    posterior = bq.wrap(
        Network(), bq.deep_ensemble(1, rank=2) if name == "tfb" else METHODS[name]()
    )
    if name == "tfb":
        trained = jax.tree.map(lambda w: np.float32(random.normal(size=w.shape)), posterior.params)
        posterior = bq.around(posterior.updated(params=trained), METHODS[name]())
    options |= {"likelihood": "categorical", "key": key, "mesh": mesh}
    steps = None if name in ("nuts", "tfb") else 12
    fitted = bq.fit(posterior, (x, y), steps=steps, batch_size=64, **options)
    return to_host(bq.predict(fitted, x[:4], key=key)).tolist()


def shares(mesh):
    """What a device holds, as a share of the whole."""

    def share(arrays):
        sizes = {id(array): array.nbytes for array in jax.tree.leaves(arrays)}  # the head is tied
        return bytes_per_device(arrays) / sum(sizes.values())

    ensemble = bq.wrap(Network(), METHODS["deep_ensemble"]())
    options = {"size": 1, "steps": 1, "key": jax.random.key(0), "mesh": mesh}
    _, state = bq.init(ensemble, "categorical", **options)
    lm = bq.load(MODEL, dtype="float32", mesh=mesh)
    stacks = Engine(lm).stacks
    return {
        "members": share([state.trainable["body.kernel"], state.optimizer[0].nu["body.kernel"]]),
        "weights": share([w for w in jax.tree.leaves(lm) if w.ndim == 2]),
        "cache": share(stacks[0].new_cache(8)),
        "copies": len(stacks),
    }


def as_on_an_accelerator(mesh):
    """The engine's other attention and scheduling, with its blocks exported on the way."""
    sizes = replace(ACCELERATOR, steps=(16,), reads=(16,), caches=(64,), grid_bytes=2**20)
    engine, platforms = Engine(bq.load(MODEL, dtype="float32", mesh=mesh), sizes=sizes), set()

    def export(*arguments, blocks=stack._blocks):
        if not platforms:
            platforms.update(jax.export.export(blocks, platforms=TARGETS)(*arguments).platforms)
        return blocks(*arguments)

    asked = [Request((5, n), (Continuation(), Continuation(seed=(n,))), 3) for n in range(6, 9)]
    with mock.patch.object(stack, "_blocks", export):
        replies = list(engine.run(asked, Sampling()))
    assert platforms == set(TARGETS)
    return [[each.log_probs.tolist() for each in reply] for reply in replies]


def command(*words):
    assert main([*map(str, words), "--dtype", "float32"]) == 0


def score(folder, out, mesh, *more):
    options = ["--posterior", "dropout", "--members", 2, "--samples", 2, "--max-new-tokens", 3]
    options += ["--model", MODEL, "--nli", NLI, "--system", "", "--out", folder / f"{out}.jsonl"]
    options += ["--scores", "sequence_nll,epistemic,semantic_entropy"]
    command("score", folder / "rows.jsonl", *options, "--mesh", mesh, *more)


def fine_tune(folder, out, mesh, *more):
    options = ["--model", MODEL, "--members", 2, "--rank", 2, "--layers", 1, "--steps", 4]
    command("fit", folder / "rows.jsonl", *options, "--out", folder / out, "--mesh", mesh, *more)


def hosts(folder):
    score(folder, "hosts", SQUARE, "--distributed")
    score(folder, "hosts-wide", WIDE)
    found = {name: fit_and_predict(name, SQUARE) for name in METHODS} | {"shares": shares(SQUARE)}
    (folder / f"hosts-{jax.process_index()}.json").write_text(json.dumps(found))

    def write_and_die(checkpoint, state, write=Checkpoint.write):
        write(checkpoint, state)
        if state.step == 2:
            os._exit(0)

    Checkpoint.write, bq.fit.__kwdefaults__["checkpoint_seconds"] = write_and_die, 0
    fine_tune(folder, "resumed", WIDE)


def devices(folder):
    for out, mesh in (("one", ONE), ("devices", SQUARE)):
        score(folder, out, mesh)
        found = {name: fit_and_predict(name, mesh) for name in METHODS} | {"shares": shares(mesh)}
        # The second mesh resumes this, though it rounds the first spectral norms in its own way.
        found["resumed"] = fit_and_predict("sngp", mesh, checkpoint=folder / "sngp")
        found["accelerator"] = as_on_an_accelerator(mesh)
        (folder / f"{out}.json").write_text(json.dumps(found))
    (folder / "resumed.jsonl").write_bytes((whole := (folder / "hosts.jsonl").read_bytes())[:-400])
    (folder / "resumed.jsonl.run.json").write_bytes((folder / "hosts.jsonl.run.json").read_bytes())
    assert whole[:-400].count(b"\n") > 1
    score(folder, "resumed", ONE)
    fine_tune(folder, "whole", ONE)
    fine_tune(folder, "resumed", SQUARE, "--remat", "--accumulate", 2)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "NUTS may not")
    {"hosts": hosts, "devices": devices}[sys.argv[1]](Path(sys.argv[2]))
