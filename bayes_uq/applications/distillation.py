"""Distillation in which the student trusts the teacher less where its members disagree."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from bayes_uq.errors import InputError
from bayes_uq.measures.decomposition import decompose, mixture_log_probs
from bayes_uq.posteriors.fitting import fit
from bayes_uq.posteriors.likelihoods import arguments, run_model
from bayes_uq.posteriors.methods.deep_ensemble import deep_ensemble
from bayes_uq.posteriors.posterior import Posterior, predict, wrap

_CHUNK = 256  # inputs that the teacher's members see at once


def soft_labels(
    teacher: Posterior, inputs: PyTree, *, key: PRNGKeyArray, members: int | None = None
) -> tuple[Float[np.ndarray, "*rows classes"], Float[np.ndarray, "*rows"]]:
    """The members' mean probabilities, and each one's weight `1 - I / ln K`, from 0 to 1."""
    if not isinstance(teacher, Posterior):
        raise InputError(
            "The teacher must be a posterior, such as bq.wrap(model, bq.mc_dropout())."
        )
    if not (rows := len(jax.tree.leaves(inputs)[0])):
        raise InputError("There are no inputs to label.")
    labels, weights = [], []
    for start in range(0, rows, _CHUNK):
        places = np.arange(start, start + min(_CHUNK, rows)) % rows  # one shape, so one program
        chunk = jax.tree.map(lambda leaf, places=places: leaf[places], inputs)
        logits = predict(teacher, *arguments(chunk), key=key, members=members)
        labels.append(np.exp(mixture_log_probs(logits)))
        weights.append(1 - np.asarray(decompose(logits).epistemic) / math.log(logits.shape[-1]))
    return np.concatenate(labels)[:rows], np.maximum(np.concatenate(weights)[:rows], 0)


def distil(
    teacher: Posterior,
    student: nnx.Module | Posterior,
    inputs: PyTree,
    *,
    key: PRNGKeyArray,
    members: int | None = None,
    weighted: bool = True,
    **options: Any,
) -> Posterior:
    """Fit a student to a teacher's `soft_labels` of unlabelled inputs, by `Σ w CE / Σ w`.

    Args:
        student: A classifier, all of whose weights train, or a posterior over one.
        weighted: False gives every input the weight 1.
        **options: Those of `fit`, such as `steps` and `optimizer`.

    Returns:
        A posterior, which can be called like the student; its `module()` is the plain model.
    """
    labelling, training = jax.random.split(key)
    labels, weights = soft_labels(teacher, inputs, key=labelling, members=members)
    targets = labels * weights[..., None] if weighted else labels
    posterior = student if isinstance(student, Posterior) else wrap(student, deep_ensemble(1))
    return fit(posterior, (inputs, targets), likelihood=_cross_entropy, key=training, **options)


def _cross_entropy(model: Any, batch: PyTree) -> Float[Array, ""]:
    """Each target is a distribution times its weight, so it also sums to that weight."""
    inputs, targets = batch
    logits = run_model(model, *arguments(inputs)).astype(jnp.float32)
    if logits.shape != targets.shape:
        raise InputError(f"The student gives {logits.shape}, and the teacher {targets.shape}.")
    return -jnp.sum(targets * jax.nn.log_softmax(logits)) / jnp.maximum(targets.sum(), 1e-12)
