"""How a model's outputs explain its targets. Everything is in nats and float32."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights

# A likelihood's own parameters sit among the weights under this prefix, so members can differ in
# them. The model never sees them.
PREFIX = "likelihood."
LOG_STD = PREFIX + "log_std"


class Likelihood(ABC):
    """A frozen dataclass that scores a batch `(inputs, targets)`."""

    @abstractmethod
    def nll(self, outputs: Array, targets: Array, weights: Weights) -> Float[Array, "batch ..."]:
        """The negative log-likelihood of each target; 0 where one is masked."""

    def count(self, targets: Any) -> Any:
        """What the mean runs over: examples, or target tokens. Takes NumPy and JAX arrays."""
        return len(targets)

    def initial(self) -> Weights:
        """The likelihood's own parameters, by names that start with `PREFIX`."""
        return {}

    def outputs(self, model: Any, inputs: PyTree) -> Array:
        """Run the model on a batch's inputs."""
        return run_model(model, *arguments(inputs))

    def __call__(self, model: Any, batch: PyTree, weights: Weights) -> Float[Array, ""]:
        """The batch's mean negative log-likelihood."""
        inputs, targets = batch
        nll = self.nll(self.outputs(model, inputs), targets, weights)
        return nll.sum() / jnp.maximum(self.count(targets), 1)


def arguments(inputs: PyTree) -> tuple:
    """A batch's inputs as the model's arguments, which a tuple already is."""
    return inputs if isinstance(inputs, tuple) else (inputs,)


def run_model(model: Any, *inputs: Any, **options: Any) -> PyTree:
    """The model's output. An only input that is callable, as packed rows are, runs the model."""
    if len(inputs) == 1 and callable(inputs[0]):
        return inputs[0](model, **options)
    return model(*inputs, **options)


def check_targets(targets: Any, expected: tuple[int, ...], outputs: Any) -> None:
    """Refuse targets that would broadcast, such as `[N]` against `[N, 1]`."""
    if targets.shape != expected:
        raise InputError(
            f"The model's outputs have shape {outputs.shape}, so the targets must have shape "
            f"{expected}, not {targets.shape}. Reshape them, or choose another likelihood."
        )


@dataclass(frozen=True)
class Categorical(Likelihood):
    """See `categorical`, `token_tags` and `next_token`.

    Attributes:
        task: Pairs of a name and plain data that say how text became the inputs and targets, such
            as the classes' names. They are saved with the posterior.
    """

    per_token: bool = False
    shifted: bool = False
    task: tuple[tuple[str, Any], ...] = ()

    def count(self, targets: Any) -> Any:
        return (targets[..., int(self.shifted) :] >= 0).sum() if self.per_token else len(targets)

    def nll(self, outputs: Array, targets: Array, weights: Weights) -> Float[Array, "batch ..."]:
        check_targets(targets, outputs.shape[:-1], outputs)
        if outputs.shape[-1] < 2:
            raise InputError("A softmax over one output is always 1. Use bq.bernoulli().")
        if not jnp.issubdtype(targets.dtype, jnp.integer):
            raise InputError(f"Class targets must be integers, not {targets.dtype}.")
        if self.shifted:  # the targets move, so that the far larger logits are not copied
            targets = jnp.roll(targets.astype(int), -1, -1).at[..., -1].set(-1)
        logits = outputs.astype(jnp.float32)
        # A label out of range gives NaN, which stops `fit`; clipping would train on a wrong class.
        chosen = jnp.take_along_axis(logits, targets[..., None], -1, mode="fill")[..., 0]
        nll = jax.nn.logsumexp(logits, -1) - chosen
        return jnp.where(targets >= 0, nll, 0 if self.per_token else jnp.nan)


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """See `bernoulli`."""

    def nll(self, outputs: Array, targets: Array, weights: Weights) -> Float[Array, "batch ..."]:
        check_targets(targets, outputs.shape, outputs)
        logits = outputs.astype(jnp.float32)
        nll = jax.nn.softplus(logits) - targets * logits
        return jnp.where((targets >= 0) & (targets <= 1), nll, jnp.nan)


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """See `gaussian`."""

    std: float | None = None
    per_input: bool = False

    def initial(self) -> Weights:
        learned = self.std is None and not self.per_input
        return {LOG_STD: jnp.zeros((), jnp.float32)} if learned else {}

    def moments(self, outputs: Array, weights: Weights) -> tuple[Array, Array]:
        """One member's means and noise variances, both shaped like the targets."""
        outputs = outputs.astype(jnp.float32)
        if not self.per_input:
            variance = jnp.exp(2 * weights[LOG_STD]) if self.std is None else self.std**2
            return outputs, jnp.broadcast_to(variance, outputs.shape)
        if outputs.ndim < 2 or outputs.shape[-1] % 2:
            raise InputError(
                "With per_input=True the last axis holds the means and then as many variances, "
                f"but the model's outputs have shape {outputs.shape}."
            )
        means, raw = jnp.split(outputs, 2, axis=-1)
        return means, jax.nn.softplus(raw) + 1e-6

    def nll(self, outputs: Array, targets: Array, weights: Weights) -> Float[Array, "batch ..."]:
        means, variances = self.moments(outputs, weights)
        check_targets(targets, means.shape, outputs)
        return gaussian_nll(targets, means, variances)


def gaussian_nll(targets: ArrayLike, means: Array, variances: Array) -> Array:
    """`-log N(targets; means, variances)`, entry by entry."""
    return 0.5 * (jnp.log(2 * np.pi * variances) + (means - targets) ** 2 / variances)


def categorical() -> Categorical:
    """Logits `[batch, classes]` and integer labels `[batch]`."""
    return Categorical()


def token_tags() -> Categorical:
    """Logits `[batch, length, tags]` and integer tags `[batch, length]`, negative to skip one."""
    return Categorical(per_token=True)


def next_token() -> Categorical:
    """Logits `[batch, length, vocabulary]`; the targets are the ids again, negative to skip one.

    The shift is made here: the logits at position `t` are scored on `targets[t + 1]`. With a
    decoder from `load`, `fit` computes logits only where there is a target.
    """
    return Categorical(per_token=True, shifted=True)


def bernoulli() -> Bernoulli:
    """Log-odds, and targets of the same shape between 0 and 1."""
    return Bernoulli()


def gaussian(std: float | None = None, *, per_input: bool = False) -> Gaussian:
    """Regression. The outputs are means, shaped like the targets. See `predict_gaussian`.

    Args:
        std: The noise's standard deviation. By default one is learned, starting from 1, so
            standardise the targets.
        per_input: The model predicts the noise too: its last axis holds `k` means and then `k`
            values whose softplus is the variance, for targets `[batch, k]`.
    """
    if std is not None and (per_input or not std > 0):
        raise InputError("Give a positive std, or per_input=True, or neither.")
    return Gaussian(std, per_input)


BY_NAME = {f.__name__: f for f in (categorical, bernoulli, gaussian, token_tags, next_token)}
