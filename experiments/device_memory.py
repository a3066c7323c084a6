"""What each device holds of Llama 3 with 8 LoRA members, from shapes alone: no array is made."""

import argparse
from functools import cache

import jax
import jax.numpy as jnp
from flax import nnx

import bayes_uq as bq
from bayes_uq.devices.memory import bytes_per_device
from bayes_uq.devices.mesh import make_mesh
from bayes_uq.generation.sizes import ACCELERATOR
from bayes_uq.generation.stack import Stack
from bayes_uq.layers.graph import Graph, Weights, split
from bayes_uq.layers.sharding import shard
from experiments.random_llama import CONFIGS, abstract_llama
from experiments.runner import Experiment, arguments

MEMBERS = 8
USABLE = 0.75 * 80 * 2**30  # what JAX takes, by default, of an H100
WIDTHS = {"8B": (1, 2, 4), "70B": (4, 8)}


@cache
def shapes(model: str) -> tuple[Graph, Weights, Weights]:
    """The model with adapters of rank 8 on every linear layer, and the members' adapters."""
    base, place = abstract_llama(CONFIGS[model]), bq.deep_ensemble(rank=8).place
    graph, weights = split(nnx.eval_shape(lambda lm: place(lm, jax.random.key(0)), base))
    own = {name: w for name, w in weights.items() if name.endswith((".a", ".b"))}
    frozen = {name: w.update(dtype=jnp.bfloat16) for name, w in weights.items()}
    return graph, frozen | own, {n: w.update(shape=(MEMBERS, *w.shape)) for n, w in own.items()}


def per_device(model: str, width: int) -> dict[str, float]:
    graph, weights, members = shapes(model)
    weights = shard(weights, graph.outline(), make_mesh({"data": 1, "model": width}))
    stack = Stack(graph.merge(weights), graph.merge(weights | members), MEMBERS, False, ACCELERATOR)
    own = bytes_per_device(members)  # held twice: by the posterior, and as its drawn members
    free = USABLE - stack.weight_bytes - own
    scratch = ACCELERATOR.within(stack.footprint, MEMBERS, free).scratch(stack.footprint)
    held = {"weights": stack.weight_bytes - own, "adapters": 2 * own, "scratch": scratch}
    return held | {
        "token": stack.footprint.slot,
        "tokens": (free - scratch) // stack.footprint.slot,
    }


def main(options: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    experiment, rows = Experiment("device_memory", options), []
    for model, widths in WIDTHS.items():
        for width in widths:
            experiment.measure(name := f"{model}, model={width}", per_device, model, width)
            if cell := experiment.cells.get(name):
                sizes = (
                    f"{cell[part] / 1e9:.1f} GB" for part in ("weights", "adapters", "scratch")
                )
                rows.append(
                    [name, *sizes, f"{cell['token'] / 1e6:.2f} MB", f"{cell['tokens']:,.0f}"]
                )
    header = [
        "model and mesh",
        "weights",
        "adapters",
        "scratch",
        "a cached token",
        "tokens that fit",
    ]
    experiment.table("device_memory", header, rows)


if __name__ == "__main__":
    main(arguments(__doc__).parse_args())
