"""Write one of everything that users store, into a new folder. Earlier folders are never changed.

Whenever a format's version rises: python -m tests.stored.make_stored tests/stored/NUMBER
"""

import json
import sys
from functools import partial
from pathlib import Path

import jax

import bayes_uq as bq
from bayes_uq.cli.main import main
from tests.stored.subjects import DECODER, QUESTIONS, SCORE, Network, X, predictions, tuned_scores

METHODS = {
    "batch_ensemble": bq.batch_ensemble(2),
    "deep_ensemble": bq.deep_ensemble(2, rank=2),
    "deep_gp": bq.deep_gp(inducing=4, width=2),
    "ivon": bq.ivon(),
    "laplace": bq.laplace(),
    "mc_dropout": bq.mc_dropout(0.3, where=lambda path, _: path == "head"),
    "mcmc": bq.mcmc(draws=2),
    "sngp": bq.sngp(features=8),
    "swag": bq.swag(columns=2),
    "variational": bq.variational(prior=bq.scale_mixture()),
}

folder = Path(sys.argv[1])
folder.mkdir()
data = X, (X[:, 0] > 0).astype(int)
fit = partial(bq.fit, data=data, likelihood="categorical", key=jax.random.key(0))
fitted = {name: fit(bq.wrap(Network(), method), steps=20) for name, method in METHODS.items()}
fitted["tfb"] = fit(bq.around(fitted["deep_ensemble"], bq.tfb()))
for name, posterior in fitted.items():
    bq.save_posterior(posterior, folder / name)
expected = {"predictions": {name: predictions(posterior) for name, posterior in fitted.items()}}

rows = [{"question": "Who?", "answers": ["Ann"]}]
options = {"members": 2, "steps": 4, "rank": 1, "layers": 1, "out": folder / "fine_tuned"}
expected["fine_tuned"] = tuned_scores(
    bq.fine_tune(bq.load(DECODER, dtype="float32"), rows, **options)
)

assert main(["score", QUESTIONS, *SCORE, "--out", str(folder / "scored.jsonl")]) == 0
settings = json.loads((folder / "scored.jsonl.run.json").read_bytes())["settings"]
rows = [
    {"correct": n * 37 % 400 > 3 * n - 600, "scores": {"sequence_nll": n / 20}} for n in range(400)
]
settings = {name: settings[name] for name in ("nli", "max_new_tokens")}
calibration = bq.calibrate(
    rows, risk=0.2, gather="none", model=DECODER, settings=settings, out=folder / "calibration.json"
)
expected["calibrated"] = [calibration.apply(rows[n]) for n in (20, 399)]
(folder / "expected.json").write_text(json.dumps(expected, indent=1))
