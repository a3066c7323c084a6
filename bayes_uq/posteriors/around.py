"""A Gaussian posterior around weights that were fine-tuned before."""

from dataclasses import replace

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import modules
from bayes_uq.layers.lora import LoRA
from bayes_uq.layers.select import replace_layers
from bayes_uq.posteriors.gaussians import WeightGaussian
from bayes_uq.posteriors.methods.deep_ensemble import DeepEnsemble
from bayes_uq.posteriors.posterior import Posterior, wrap


def around(trained: Posterior, method: WeightGaussian) -> Posterior:
    """Like `wrap`, but `method` starts from weights that were fine-tuned before.

    Adapters keep their places, and the result is saved and loaded on the same base model.

    Args:
        trained: From `deep_ensemble`, whose first member is taken, or from `load_peft`.
        method: `laplace`, `tfb`, `variational` or `ivon`.

    Examples:
        >>> import bayes_uq as bq
        >>> from flax import nnx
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
        adapted = list(modules(model, LoRA))
        model = replace_layers(model, adapted, lambda _, lora: lora.layer)  # type: ignore[attr-defined]
    posterior = wrap(model, method)
    tuned = {name: trained.shared[name] for name in trained.own} | trained.centre
    mean = {name: tuned.get(name, w) for name, w in posterior.params["mean"].items()}
    return posterior.updated(shared=tuned, params=posterior.params | {"mean": mean})
