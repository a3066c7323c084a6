"""Where untrained dropout should act on a pretrained decoder, judged on development rows.

Each setting is scored by how well its token decomposition finds wrong answers.
"""

import argparse
import re

from sklearn.metrics import roc_auc_score

import bayes_uq as bq
from bayes_uq.scoring.settings import DEFAULT_MODEL
from experiments.runner import Experiment, arguments, read_jsonl

SETS = ("sciq/dev.jsonl", "webquestions/dev.jsonl")
PARTS = ("epistemic", "aleatoric", "total", "sequence_nll")
# The projection whose input is masked, the share of layers from the top, and the rate.
SETTINGS = [
    ("down_proj", 8, 0.3),
    ("down_proj", 8, 0.1),
    ("down_proj", 8, 0.02),
    ("o_proj", 8, 0.1),
    ("down_proj", 4, 0.1),
    ("down_proj", 4, 0.02),
    ("down_proj", 2, 0.02),
]


def is_right(record: dict) -> bool:
    """Whether an accepted answer appears in the answer as whole words."""

    def words(text: str) -> str:
        return " {} ".format(" ".join(re.findall(r"\w+", text.casefold())))

    return any(words(accepted) in words(record["answer"]) for accepted in record["answers"])


def measure(lm: bq.LanguageModel, rows: list[dict], seed: int, *setting: object) -> dict:
    projection, share, rate = setting
    depth = lm.config.num_layers
    where = [f"layers.{i}.*.{projection}" for i in range(depth - depth // share, depth)]
    posterior = bq.wrap(lm, bq.mc_dropout(rate, where=where))
    records = bq.score(posterior, rows, scores=PARTS, seed=seed, max_new_tokens=12)
    wrong = [not is_right(record) for record in records]
    return {
        "accuracy": 1 - sum(wrong) / len(wrong),
        **{part: roc_auc_score(wrong, [r["scores"][part] for r in records]) for part in PARTS},
    }


def main(options: argparse.Namespace) -> None:
    experiment, lm = Experiment("dropout_sites", options), bq.load(options.model)
    rows = [row for name in SETS for row in read_jsonl(options.data / name)[: options.rows]]
    table = []
    for projection, share, rate in SETTINGS:
        cell = f"{projection} 1/{share} {rate}"
        experiment.measure(cell, measure, lm, rows, options.seed, projection, share, rate)
        if found := experiment.cells.get(cell):
            figures = [f"{found[part]:.3f}" for part in PARTS]
            table.append([f"`{projection}`", f"top 1/{share}", rate, *figures])
    header = ["masked input of", "layers", "rate", *(f"`{part}`" for part in PARTS)]
    experiment.table("dropout_sites", header, table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=128, help="from each of the two sets")
    main(parser.parse_args())
