"""Data sets as frozen features, computed once for all the experiments that use them."""

import argparse
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import platformdirs

from bayes_uq.applications.embedding import embed
from bayes_uq.applications.options import DEFAULT_ENCODER
from bayes_uq.evaluation.metrics import auroc
from experiments.runner import arguments, read_jsonl


def feature_arguments(description: str | None) -> argparse.ArgumentParser:
    """The usual options, and where features are kept."""
    parser = arguments(description)
    default = platformdirs.user_cache_path("bayes_uq") / "features"
    parser.add_argument("--cache", type=Path, default=default, help="keeps the features")
    return parser


def cached(
    cache: Path, texts: Sequence[str], model: str = DEFAULT_ENCODER, embedding: str = "prompt"
) -> np.ndarray:
    """The texts' features."""
    return kept(cache, [model, embedding, texts], lambda: embed(texts, model, embedding=embedding))


def kept(cache: Path, inputs: list, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """An array that is computed only once for the same inputs."""
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    if not (path := cache / f"{digest[:16]}.npy").exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.save(path, compute())
    return np.load(path)


def labelled(
    options: argparse.Namespace, name: str, model: str = DEFAULT_ENCODER
) -> tuple[np.ndarray, np.ndarray]:
    """The features and labels of a file such as "clinc150/train"."""
    rows = read_jsonl(options.data / f"{name}.jsonl")
    features = cached(options.cache, [row["text"] for row in rows], model)
    return features, np.array([row["label"] for row in rows])


def mean_and_error(values: Sequence[float], scale: float = 1, digits: int = 3) -> str:
    """The mean and its standard error."""
    error = np.std(values, ddof=1) / len(values) ** 0.5
    return f"{scale * np.mean(values):.{digits}f} ± {scale * error:.{digits}f}"


def resampled(
    metric: Callable[..., float], *columns: Sequence, groups: Sequence | None = None
) -> list[float]:
    """A metric of some columns, and its standard error over resamples of rows or of groups."""
    arrays, random = [np.asarray(column) for column in columns], np.random.default_rng(0)
    rows = np.arange(len(arrays[0]))
    members = None if groups is None else [rows[np.equal(groups, g)] for g in sorted(set(groups))]
    values = []
    for _ in range(100):
        drawn = random.choice(len(members or rows), len(members or rows))
        drawn = np.concatenate([members[n] for n in drawn]) if members else drawn
        values.append(metric(*(array[drawn] for array in arrays)))
    return [float(metric(*arrays)), float(np.nanstd(values))]


def roc_area(positive: np.ndarray, scores: np.ndarray) -> float:
    """AUROC, or NaN without both kinds of row."""
    return np.nan if (area := auroc(scores, ~positive)) is None else area


def shown(figure: Sequence[float], digits: int = 3) -> str:
    """What `resampled` gave."""
    return f"{figure[0]:.{digits}f} ± {figure[1]:.{digits}f}"
