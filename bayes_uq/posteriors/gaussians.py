"""What the methods that fit a Gaussian over weights have in common."""

from dataclasses import dataclass

import jax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from bayes_uq.layers.graph import Weights, parameters
from bayes_uq.layers.sampling import normal_like
from bayes_uq.posteriors.subspace import Subspace


@dataclass(frozen=True, kw_only=True)
class WeightGaussian(Subspace):
    """A Gaussian with the mean `params["mean"]`. Other trained weights are point estimates."""

    @property
    def trains_all(self) -> bool:
        """A head or fast weights on an untrained model are of no use unless the rest trains too."""
        return not self.pretrained and self.on in ("head", "rank_one")

    @property
    def updates_state(self) -> bool:
        return self.trains_all or super().updates_state

    def pick(self, placed: nnx.Module) -> dict[str, nnx.Variable]:
        return parameters(placed) if self.trains_all else super().pick(placed)

    def centre(self, params: PyTree) -> Weights:
        return params["mean"]


@dataclass(frozen=True, kw_only=True)
class MeanField(WeightGaussian):
    """Independent weights, with the deviations `params["std"]`."""

    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        noise = normal_like(jax.random.fold_in(key, index), params["mean"])
        return {n: mean + params["std"][n] * noise[n] for n, mean in params["mean"].items()}
