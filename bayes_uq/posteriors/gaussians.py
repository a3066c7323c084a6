"""What the methods that fit a Gaussian over weights have in common."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights, variables
from bayes_uq.layers.lora import LoRA
from bayes_uq.layers.sampling import normal_like
from bayes_uq.layers.select import replace_layers
from bayes_uq.posteriors.methods.deep_ensemble import DeepEnsemble
from bayes_uq.posteriors.posterior import Posterior, wrap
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
        if not self.trains_all:
            return super().pick(placed)
        return {name: v for name, v in variables(placed).items() if isinstance(v, nnx.Param)}

    def centre(self, params: PyTree) -> Weights:
        return params["mean"]


@dataclass(frozen=True, kw_only=True)
class MeanField(WeightGaussian):
    """Independent weights, with the deviations `params["std"]`."""

    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        noise = normal_like(jax.random.fold_in(key, index), params["mean"])
        return {n: mean + params["std"][n] * noise[n] for n, mean in params["mean"].items()}


def in_float32(chosen: dict[str, nnx.Variable]) -> Weights:
    """The variables' values, as they are fitted."""
    return {name: jnp.asarray(v.get_value(), jnp.float32) for name, v in chosen.items()}


def around(trained: Posterior, method: WeightGaussian) -> Posterior:
    """Like `wrap`, but `method` starts from weights that were fine-tuned before.

    Adapters keep their places, and the result is saved and loaded on the same base model.

    Args:
        trained: From `deep_ensemble`, whose first member is taken, or from `load_peft`.
        method: `laplace`, `tfb`, `variational` or `ivon`.

    Examples:
        >>> import bayes_uq as bq
        >>> lora = bq.wrap(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), bq.deep_ensemble(1, rank=2))
        >>> bq.around(lora, bq.laplace()).method.rank
        2
    """
    old = getattr(trained, "method", None)
    if not isinstance(old, DeepEnsemble) or old.on == "rank_one":
        raise InputError(
            "around starts from bq.load_peft, or from bq.deep_ensemble on weights, LoRA or a head. "
            "For a plain model, use bq.wrap."
        )
    if not isinstance(method, WeightGaussian):
        raise InputError(f"around takes laplace, tfb, variational or ivon, not {method!r}.")
    model = trained.module()
    if old.on != "weights":
        kept = ("on", "where", "rank", "alpha", "head")
        method = replace(method, **{name: getattr(old, name) for name in kept})
    elif method.on in ("lora", "rank_one"):
        raise InputError(f"This posterior has no adapters, which on={method.on!r} would need.")
    if old.on == "lora":
        adapted = [".".join(map(str, p)) for p, m in nnx.iter_modules(model) if isinstance(m, LoRA)]
        model = replace_layers(model, adapted, lambda _, lora: lora.layer)  # type: ignore[attr-defined]
    posterior = wrap(model, method)
    tuned = {name: trained.shared[name] for name in trained.own} | trained.centre
    mean = {name: tuned.get(name, w) for name, w in posterior.params["mean"].items()}
    return posterior.updated(shared=tuned, params=posterior.params | {"mean": mean})
