"""The models and rows behind the stored files. Changing them would orphan those files."""

import jax
import numpy as np
from flax import nnx

import bayes_uq as bq

X = np.cos(np.arange(48.0), dtype=np.float32).reshape(16, 3)
QUESTIONS = "examples/questions.jsonl"
DECODER, NLI = "tests/data/checkpoints/smollm2", "tests/data/checkpoints/deberta-v3"
SCORE = ["--model", DECODER, "--nli", NLI, "--dtype", "float32", "--max-new-tokens", "3"]


class Network(nnx.Module):
    """Its weights owe nothing to a random number generator, which a new JAX might change."""

    def __init__(self):
        def waves(key, shape, dtype):
            return jax.numpy.sin(np.arange(np.prod(shape)).reshape(shape) ** 2).astype(dtype)

        self.hidden = nnx.Linear(3, 4, kernel_init=waves, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(4, 2, kernel_init=waves, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(nnx.tanh(self.hidden(x)))


def predictions(posterior):
    return bq.predict(posterior, X[:2], key=jax.random.key(0), members=2).ravel().tolist()


def tuned_scores(posterior):
    [record] = bq.score(posterior, "Who?", scores="total,epistemic", max_new_tokens=3)
    return record["scores"]
