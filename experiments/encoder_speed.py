"""Useful tokens a second of the default NLI model in bfloat16, beside a bare matrix product.

Run as `python experiments/encoder_speed.py`. Speed does not depend on the ids, so they are random.
"""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import load_encoder
from bayes_uq.models.tokenizer import Encoding

WORKLOADS = [(800, 5, 20), (200, 30, 70), (8, 5, 20), (4, 300, 512)]  # pairs, shortest, longest


def median_seconds(function: Callable[[], object], *, repeats: int) -> float:
    """The median time of a call, after one more that compiles."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[1:]))


def main() -> None:
    checkpoint = open_checkpoint("cross-encoder/nli-deberta-v3-small")
    run = compile_encoder(load_encoder(checkpoint, dtype=jnp.bfloat16))
    rng = np.random.default_rng(0)
    a, b = (jnp.asarray(rng.normal(size=s), jnp.bfloat16) for s in [(1024, 768), (768, 3072)])
    product = partial(jax.jit(partial(jnp.dot, preferred_element_type=jnp.float32)), a, b)
    for count, shortest, longest in WORKLOADS:
        lengths = rng.integers(shortest, longest + 1, count)
        pairs = [Encoding(rng.integers(5, 9999, n).tolist(), [0] * n) for n in lengths]
        speed = lengths.sum() / median_seconds(partial(run, pairs), repeats=3)
        gflops = 2e-9 * a.size * b.shape[1] / median_seconds(product, repeats=20)
        print(
            f"{count} pairs of {shortest} to {longest} tokens: {speed:.0f} tokens/s "
            f"(bare product: {gflops:.0f} GFLOP/s)"
        )


if __name__ == "__main__":
    main()
