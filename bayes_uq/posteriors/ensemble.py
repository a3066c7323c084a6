"""What the methods with a fixed number of members have in common."""

from dataclasses import dataclass

from jaxtyping import Array, Int, PRNGKeyArray

from bayes_uq.layers.graph import Weights
from bayes_uq.posteriors.subspace import Subspace, take


@dataclass(frozen=True, kw_only=True)
class Ensemble(Subspace):
    """Its `params` are the members, stacked. The first is the centre."""

    members: int

    def draw(self, params: Weights, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        return take(params, index)

    def centre(self, params: Weights) -> Weights:
        return take(params, 0)

    def size(self, params: Weights) -> int:
        return self.members
