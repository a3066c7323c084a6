"""What a method must say: how a member is drawn, and how the distribution is fitted."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.layers.graph import Weights

if TYPE_CHECKING:
    import optax

    from bayes_uq.posteriors.posterior import Posterior
    from bayes_uq.posteriors.training import Problem, State


class Method(ABC):
    """Where a posterior's randomness lives and how it is drawn. Frozen dataclasses of settings.

    A member is the few arrays, by dotted path, in which it differs from the shared weights.

    Attributes:
        linearised: Members are applied to first order about the centre.
        bagging: Each replica sees its own bootstrap resample of the data.
    """

    linearised: bool = False
    bagging: bool = False

    @abstractmethod
    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        """The model with this method's layers, their noise off, and the method's `params`."""

    @abstractmethod
    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        """Member number `index`. It depends on nothing but these arguments."""

    def centre(self, params: PyTree) -> Weights:
        """The member that gives a point prediction."""
        return {}

    def size(self, params: PyTree) -> int | None:
        """How many members there are, or `None` if any number can be drawn."""
        return None

    def diagnostics(self, params: PyTree) -> dict[str, float]:
        """Figures that say how well the fit went."""
        return {}

    # Fitting, in the order of the calls. `start`, `objective` and `update` are traced, and are
    # written for one replica.

    @property
    def replicas(self) -> int | None:
        """How many independent runs to `vmap`, each with its own key, batches and optimiser."""
        return None

    @property
    def updates_state(self) -> bool:
        """Whether batch statistics and other state of the model follow the training data."""
        return False

    def steps(self, asked: int | None) -> int:
        """How many steps to take, given how many the user asked for."""
        return 2000 if asked is None else asked

    def optimizer(self, posterior: Posterior, steps: int) -> optax.GradientTransformation:
        """The optimiser when the user gives none."""
        raise NotImplementedError

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[PyTree, PyTree]:
        """The first `state.trainable`, which the optimiser moves, and `state.extra`."""
        raise NotImplementedError

    def objective(
        self, problem: Problem, trainable: PyTree, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        """`mean NLL + (KL or -log prior) / problem.size`, and the model's new buffers."""
        raise NotImplementedError

    def update(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        """One step and its loss. By default the optimiser descends `objective`."""
        return problem.descend(state, batch, key)[:2]

    def collect(self, problem: Problem, state: State) -> Posterior:
        """The posterior so far. Replicas are on the first axis of the state's arrays."""
        raise NotImplementedError

    def finish(
        self, problem: Problem, posterior: Posterior, batches: Iterable[PyTree], key: PRNGKeyArray
    ) -> Posterior:
        """Work after the last step. Each pass over `batches` gives every example exactly once."""
        return posterior
