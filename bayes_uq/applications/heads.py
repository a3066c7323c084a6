"""A posterior over a classifier on frozen features, quick enough to fit again and again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_uq.api.loading import keep_compiled_programs
from bayes_uq.applications.embedding import Features
from bayes_uq.applications.options import HEADS
from bayes_uq.checks import check_choice
from bayes_uq.layers.graph import Weights
from bayes_uq.measures.decomposition import Decomposition, decompose
from bayes_uq.posteriors.fitting import fit
from bayes_uq.posteriors.likelihoods import Categorical
from bayes_uq.posteriors.method import Method
from bayes_uq.posteriors.methods.deep_gp import deep_gp
from bayes_uq.posteriors.methods.laplace import laplace
from bayes_uq.posteriors.methods.mc_dropout import mc_dropout
from bayes_uq.posteriors.methods.sngp import sngp
from bayes_uq.posteriors.posterior import Posterior, predict, wrap

MEMBERS = 8
BATCH, LEAST_STEPS, EPOCHS = 256, 120, 6
# The prior's standard deviation of a typical input's logits. Laplace's members are as wide as the
# prior in most directions, so theirs is narrower.
_LOGIT_STD = {"dropout": 12.0, "laplace": 3.0}
_CHUNK = 512  # rows that are predicted together


@dataclass(frozen=True)
class NoisyLabels(Categorical):
    """Each label is, with probability `noise`, drawn at random. One below zero is skipped."""

    per_token: bool = True
    noise: float = 0.0

    def nll(self, outputs: Array, targets: Array, weights: Weights) -> Float[Array, " batch"]:
        clean = super().nll(outputs, targets, weights)
        if not self.noise:
            return clean
        at_random = math.log(self.noise / outputs.shape[-1])
        noisy = -jnp.logaddexp(math.log1p(-self.noise) - clean, at_random)
        return jnp.where(targets >= 0, noisy, 0)


class Head(NamedTuple):
    """A fitted posterior, with the shift and scale of its inputs and the key of its members."""

    posterior: Posterior
    shift: Float[np.ndarray, " features"]
    scale: float
    key: PRNGKeyArray

    def probabilities(self, features: Features) -> Float[np.ndarray, "rows classes"]:
        """Those of the centre. A mean over a few members would add noise to every ranking."""
        parts = [_probabilities(self.posterior, x) for x in self._chunks(features)]
        return np.concatenate(parts)[: len(features)]

    def logits(self, features: Features) -> Float[np.ndarray, "members rows classes"]:
        """Every member's. A member is one function on all rows."""
        return np.concatenate(list(self._members(features)), 1)[:, : len(features)]

    def uncertainty(self, features: Features) -> Decomposition:
        """Each row's, without holding all the members' logits at once."""
        parts = [np.stack(decompose(logits)) for logits in self._members(features)]
        return Decomposition(*np.concatenate(parts, 1)[:, : len(features)])

    def _members(self, features: Features) -> Iterator[Array]:
        count = self.posterior.method.size(self.posterior.params) or MEMBERS
        for x in self._chunks(features):
            yield predict(self.posterior, x, key=self.key, members=count)

    def _chunks(self, features: Features) -> Iterator[Features]:
        for start in range(0, len(features), _CHUNK):
            x = (features[start : start + _CHUNK] - self.shift) / self.scale
            yield np.pad(x, ((0, _CHUNK - len(x)), (0, 0)))


def fit_head(
    features: Features,
    targets: Int[np.ndarray, " rows"],
    classes: int,
    *,
    key: PRNGKeyArray,
    head: str | Method = HEADS[0],
    noise: float = 0.0,
    narrowing: float = 1.0,
) -> Head:
    """Fit one of `HEADS`, or any method around a linear layer.

    Args:
        noise: As in `NoisyLabels`.
        narrowing: Divides the inputs, which for a linear head narrows the prior by as much, with no
            new program to compile.
    """
    keep_compiled_programs()
    (rows, width), shift = features.shape, features.mean(0)
    scale = narrowing * (float(np.sqrt(np.mean((features - shift) ** 2))) or 1.0)
    # Skipped rows round the size up, so that folds and rounds share their compiled programs.
    unit = max(BATCH, 1 << (rows.bit_length() - 2) if rows > 1 else 1)
    places = np.arange(-(-rows // unit) * unit)
    data = (features[places % rows] - shift) / scale, np.full(len(places), -1, np.int32)
    data[1][:rows] = targets
    layer: nnx.Module = nnx.Linear(
        width, classes, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0)
    )
    if head in ("sngp", "deep_gp"):  # around a bare layer, a GP would scale each column by itself
        layer = nnx.Sequential(layer)
    start, training, members = jax.random.split(key, 3)
    posterior = fit(
        wrap(layer, _method(head, width), key=start),
        data,
        likelihood=NoisyLabels(noise=noise),
        key=training,
        steps=max(LEAST_STEPS, EPOCHS * len(places) // BATCH),
        batch_size=BATCH,
        report_every=10**9,
        progress=False,
    )
    return Head(posterior, shift, scale, members)


def _method(head: str | Method, width: int) -> Method:
    if isinstance(head, Method):
        return head
    check_choice("head", head, HEADS)
    if head not in _LOGIT_STD:
        return sngp() if head == "sngp" else deep_gp()
    std = _LOGIT_STD[head] / math.sqrt(width)
    if head == "laplace":
        return laplace(structure="kronecker", prior_std=std)
    return mc_dropout(prior_std=std)


@jax.jit
def _probabilities(posterior: Posterior, x: Array) -> Array:
    return jax.nn.softmax(posterior(x))
