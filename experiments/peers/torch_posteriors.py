"""The jobs of `experiments.training_speed` in torch libraries, each as its manual has it.

That script starts this one in the peers' own environment, with the settings as JSON. Each line of
standard input names a peer, a method and a job. The line printed for it holds the median seconds
of a call in each dtype.
"""

import copy
import json
import statistics
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version
from types import ModuleType, SimpleNamespace

import gpytorch as gp
import numpy as np
import peft
import posteriors
import torch
import torchopt
import transformers as hf
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from laplace import Laplace
from torch import nn
from torch.nn.functional import cross_entropy

# probly's image data sets would import torchvision, which must match torch's build.
sys.modules["probly.data"] = ModuleType("data")
probly = import_module("probly.representation")

S = SimpleNamespace(**json.loads(sys.argv[1]))
IDS = torch.randint(1000, 20_000, (S.batch, S.length))
LABELS = torch.randint(S.classes, (S.batch,))
RATE = 1e-5


class Classifier(nn.Module):
    """Token ids to logits, which is the form that these libraries take."""

    def __init__(self, dtype):
        super().__init__()
        self.body = hf.AutoModel.from_pretrained(
            S.model, dtype=dtype, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        self.head = nn.Linear(self.body.config.hidden_size, S.classes, dtype=dtype)

    def forward(self, ids):
        return self.head(self.body(ids).pooler_output)


def with_lora(dtype, adapters=1, dropout=0.0):
    targets = ["query", "key", "value", "dense"]
    config = peft.LoraConfig(
        r=S.rank, target_modules=targets, lora_dropout=dropout, modules_to_save=["head"]
    )
    model = peft.get_peft_model(Classifier(dtype), config, "0")
    for number in range(1, adapters):
        model.add_adapter(str(number), copy.deepcopy(config))
    return model.to(dtype).train()


def adam(model, loss):
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], RATE, fused=True
    )

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def nll(model):
    return cross_entropy(model(IDS).float(), LABELS)


def passes(model):
    return lambda: [model(IDS) for _ in range(S.members)]


def peft_lora(dtype, dropout=0.0):
    model = with_lora(dtype, dropout=dropout)
    return adam(model, lambda: nll(model)), passes(model)


def peft_ensemble(dtype):
    model, steps = with_lora(dtype, S.members), []

    def each(job):
        for number in range(S.members):
            model.set_adapter(str(number))
            job(number)

    each(lambda _: steps.append(adam(model, lambda: nll(model))))
    return lambda: each(lambda number: steps[number]()), lambda: each(lambda _: model(IDS))


def represented(model):
    return lambda: model.predict_representation(IDS, S.members, logits=True)


def probly_dropout(dtype):
    model = probly.Dropout(Classifier(dtype), p=0.1).train()
    return adam(model, lambda: nll(model)), represented(model)


def probly_bayesian(dtype):
    model = probly.Bayesian(linear_only(dtype), use_base_weights=True, posterior_std=1e-3).to(dtype)
    return adam(model, lambda: nll(model) + model.kl_divergence / S.size), represented(model)


def probly_heads(dtype):
    model = Classifier(dtype)
    head, model.head = model.head, nn.Identity()
    members = probly.SubEnsemble(model, S.members, head)
    return None, lambda: members.predict_representation(IDS, logits=True)


def linear_only(dtype):
    """A classifier in which only the linear layers train."""
    model = Classifier(dtype).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.requires_grad_(True)
    return model


def bayesian_torch(dtype, kind):
    model = linear_only(dtype)
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0}
    start = {"posterior_rho_init": -7.0, "moped_enable": True, "moped_delta": 0.01}
    dnn_to_bnn(model, prior | start | {"type": kind})
    model.to(dtype)
    return adam(model, lambda: nll(model) + get_kl_loss(model) / S.size), passes(model)


def in_posteriors(model, algorithm, *arguments, **options):
    weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    model.requires_grad_(False)

    def run(drawn, ids):  # its draws are float32 whatever the weights are
        cast = {name: drawn[name].to(weight.dtype) for name, weight in weights.items()}
        return torch.func.functional_call(model, cast, ids)

    def log_posterior(weights, batch):
        logits = run(weights, batch[0])
        prior = sum(w.square().sum() for w in weights.values()) / (2 * S.size)
        return -cross_entropy(logits.float(), batch[1]) - prior, torch.tensor([])

    transform = algorithm.build(log_posterior, *arguments, temperature=1 / S.size, **options)
    state = transform.init(weights)

    def predict():
        for _ in range(S.members):
            run(algorithm.sample(state), IDS)

    return lambda: transform.update(state, (IDS, LABELS), inplace=True), predict


def posteriors_vi(model):
    return in_posteriors(model, posteriors.vi.diag, torchopt.adam(RATE), init_log_sds=-7.0)


def laplace_torch(model, subset, **options):
    data = IDS.repeat(S.laplace_batches, 1), LABELS.repeat(S.laplace_batches)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), S.batch)
    laplace = Laplace(model.eval(), "classification", subset, "kron", **options)

    @torch.enable_grad()
    def predict():
        return laplace.predictive_samples(IDS, pred_type="glm", n_samples=S.members)

    return lambda: laplace.fit(loader), predict


def laplace_head(dtype):
    # Its eigendecompositions have no bfloat16 form, so the head stays in float32.
    model = Classifier(dtype).requires_grad_(False)
    model.body.pooler.register_forward_hook(lambda *call: call[2].float())
    model.head.float().requires_grad_(True)
    return laplace_torch(model, "last_layer", last_layer_name="head")


class Layer(gp.models.deep_gps.DeepGPLayer):
    """As ours: whitened, one RBF kernel and one set of inducing inputs for all outputs."""

    def __init__(self, inputs, outputs):
        shape = torch.Size([outputs] if outputs else [])
        values = gp.variational.CholeskyVariationalDistribution(S.inducing, shape)
        strategy = gp.variational.VariationalStrategy(
            self, torch.randn(S.inducing, inputs), values, jitter_val=1e-4
        )
        super().__init__(strategy, inputs, outputs)
        self.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel(ard_num_dims=inputs))
        self.kernel.base_kernel.lengthscale = inputs**0.5

    def forward(self, x):
        mean = x.diagonal(0, -3, -1).mT if self.output_dims else x.new_zeros(x.shape[:-1])
        return gp.distributions.MultivariateNormal(mean, self.kernel(x))


class DeepGP(gp.models.deep_gps.DeepGP):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = Layer(S.columns, S.columns), Layer(S.columns, None)
        self.likelihood = gp.likelihoods.GaussianLikelihood()

    def forward(self, x):
        return self.last(self.hidden(x))


def gpytorch_deep_gp(dtype):
    table = torch.tensor(np.load(S.table), dtype=dtype)
    x, y, model = table[: S.gp_batch, :-1], table[: S.gp_batch, -1], DeepGP().to(dtype)
    elbo = gp.mlls.DeepApproximateMLL(gp.mlls.VariationalELBO(model.likelihood, model, len(table)))

    def loss():
        with gp.settings.num_likelihood_samples(1):
            return -elbo(model(x), y)

    def predict():
        with gp.settings.num_likelihood_samples(S.gp_members):
            outputs = model.likelihood(model.eval()(x))
            return outputs.mean, outputs.variance

    return adam(model, loss), predict


BUILDERS = {
    ("PEFT", "lora"): peft_lora,
    ("PEFT", "dropout_lora"): lambda dtype: peft_lora(dtype, 0.1),
    ("PEFT", "ensemble_lora"): peft_ensemble,
    ("probly", "dropout"): probly_dropout,
    ("probly", "variational"): probly_bayesian,
    ("probly", "ensemble_head"): probly_heads,
    ("bayesian-torch", "variational"): lambda dtype: bayesian_torch(dtype, "Reparameterization"),
    ("bayesian-torch", "flipout"): lambda dtype: bayesian_torch(dtype, "Flipout"),
    ("posteriors", "variational"): lambda dtype: posteriors_vi(linear_only(dtype)),
    ("posteriors", "variational_lora"): lambda dtype: posteriors_vi(with_lora(dtype)),
    ("posteriors", "sghmc_lora"): lambda dtype: in_posteriors(
        with_lora(dtype), posteriors.sgmcmc.sghmc, RATE, momenta=0.0
    ),
    ("laplace-torch", "laplace_head"): laplace_head,
    ("laplace-torch", "laplace_lora"): lambda dtype: laplace_torch(with_lora(dtype), "all"),
    ("GPyTorch", "deep_gp"): gpytorch_deep_gp,
}


def seconds(call):
    """The median of the calls that fill a burst, after one to warm up if calls are short."""
    began = time.perf_counter()
    call()
    if (first := time.perf_counter() - began) > 10:
        return first
    times = []
    while not times or sum(times) < S.burst:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(peer, method, job):
    found = {}
    # Cholesky factors have no bfloat16 form.
    whole_factors = method in ("deep_gp", "laplace_lora")
    for dtype in ["float32"] if whole_factors else sorted({S.dtype, "float32"}):
        train, predict = BUILDERS[peer, method](getattr(torch, dtype))
        if peer == "laplace-torch" and job == "predict":
            train()
        found[dtype] = seconds(train if job == "train" else torch.no_grad()(predict))
    return found


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    packages = "torch transformers peft probly posteriors laplace-torch bayesian-torch gpytorch"
    print(json.dumps({name: version(name) for name in packages.split()}), flush=True)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            found = measure(*line.split())
        print(json.dumps(found), flush=True)
