"""The options of fine-tuning, and each method's settings for it. `--help` imports this file."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import TYPE_CHECKING, Any

from bayes_uq.checks import check_count
from bayes_uq.errors import InputError
from bayes_uq.generation.options import MAX_MEMBERS, Options
from bayes_uq.posteriors import methods

if TYPE_CHECKING:
    from bayes_uq.posteriors.method import Method
    from bayes_uq.records.rows import Kind

# TFB trains nothing, and IVON's steps are not Adam's. In Python both can be given as objects.
METHODS = ("lora", *(name for name in methods.NAMES if name not in ("ivon", "tfb")))
# A method's arguments where they differ from its own defaults, which suit small networks.
RECIPES: dict[str, dict[str, Any]] = {
    "lora": {"members": 1},
    "mcmc": {"descent": 0.75, "temperature": 0.01},
}
# And on one kind of rows. All were chosen on validation rows; see docs/fine_tuning.md.
BY_KIND: dict[tuple[str, Kind], dict[str, Any]] = {
    ("variational", "answers"): {"kl_weight": 0.01, "prior_std": 0.05},
    ("laplace", "choices"): {"tolerance": 0.3},
}
FOR_CLASSIFIERS = ("deep_gp", "sngp")
LEARNING_RATES = {"answers": 5e-3, "choices": 3e-3, "labels": 1e-3}
EPOCHS, LEAST_STEPS = 3, 200


@dataclass(frozen=True, kw_only=True)
class Training:
    """How to fine-tune.

    Attributes:
        method: A name in `METHODS`, of which "lora" is plain LoRA, with no posterior. Or a method
            such as `bq.swag(rank=4)`, which then stands for `members`, `rank` and `layers`.
        steps: By default enough for three passes over the rows, and at least 200.
        batch_size: About how many examples each step sees.
        accumulate: Take each batch in at least this many parts, to save memory.
        remat: Compute activations again for the gradient instead of keeping them, to save memory.
        learning_rate: Adam's peak rate. By default as in `LEARNING_RATES` for a named method.
        members: Of an ensemble, or how many Markov chains.
        rank: Of the LoRA adapters.
        layers: How many of the top layers get adapters. With 0 only a classifier's head trains.
        system: The system message. The default gives none; `None` gives that of `score`.
        stop: The first of these ends each answer, in place of the model's end token.
    """

    method: str | Method = "deep_ensemble"
    steps: int | None = None
    batch_size: int = 16
    accumulate: int = 1
    remat: bool = False
    learning_rate: float | None = None
    members: int | None = None
    rank: int = 8
    layers: int = 4
    system: str | None = ""
    stop: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.method, str) and self.method not in METHODS:
            raise InputError(f"There is no method {self.method!r}. Methods: {', '.join(METHODS)}.")
        if self.steps is not None:
            check_count("steps", self.steps, 1, 10**9)
        if self.members is not None:
            check_count("members", self.members, 1, MAX_MEMBERS)
            if not isinstance(self.method, str) or self.method == "lora" or not self._counted():
                raise InputError(
                    "In fitting, members is for an ensemble or for mcmc's chains. Other methods "
                    "give as many members as you ask for when you score."
                )
        check_count("batch_size", self.batch_size, 1)
        check_count("accumulate", self.accumulate, 1)
        check_count("rank", self.rank, 1, 1024)
        check_count("layers", self.layers, 0)
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be above 0, not {self.learning_rate}.")
        object.__setattr__(self, "stop", Options(stop=self.stop, seed=self.seed).stop)

    def steps_for(self, examples: int) -> int:
        """How many steps to take on this many examples."""
        return self.steps or max(math.ceil(EPOCHS * examples / self.batch_size), LEAST_STEPS)

    def rate_for(self, kind: Kind) -> float | None:
        """Adam's peak rate on this kind of rows, or `None` for the method's own."""
        named = isinstance(self.method, str)
        return self.learning_rate or (LEARNING_RATES[kind] if named else None)

    def build(self, *, depth: int, steps: int, kind: Kind) -> Method:
        """The method, for a model with `depth` layers."""
        if not isinstance(self.method, str):
            return self.method
        classifier = kind == "labels"
        if not classifier and (self.method in FOR_CLASSIFIERS or not self.layers):
            subject = self.method if self.layers else "Training no layers"
            raise InputError(f"{subject} is for a classifier, on rows of 'text' and 'label'.")
        arguments = RECIPES.get(self.method, {}) | BY_KIND.get((self.method, kind), {})
        if self.members is not None:
            arguments |= dict.fromkeys(self._counted(), self.members)
        if self.method == "mcmc":
            arguments["draws"] = min(8, max(steps // 8, 1))
        if self.layers:
            where = [f"layers.{layer}" for layer in range(depth)[-self.layers :]]
            arguments |= {"rank": self.rank, "where": where + ["pooler"] * classifier}
        elif self.method in ("mc_dropout", "batch_ensemble"):
            raise InputError(f"{self.method} acts on adapters, so it needs at least one layer.")
        else:
            arguments["on"] = "head"
        return self._maker()(**arguments)

    def _maker(self) -> Callable[..., Method]:
        name = "deep_ensemble" if self.method == "lora" else str(self.method)
        return getattr(methods.module_of(name), name)

    def _counted(self) -> set[str]:
        """The method's own argument for how many runs to train, if it has one."""
        return {"members", "chains"} & signature(self._maker()).parameters.keys()
