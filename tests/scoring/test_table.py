"""The named scores, from evidence to record, on cases with known values."""

import json
from pathlib import Path

import numpy as np
import pytest

from bayes_uq.generation.requests import Completion
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.meanings import add_meanings
from bayes_uq.scoring.records import make_record
from bayes_uq.scoring.table import choose_scores

CASES = json.loads(Path("tests/data/answer_scores.json").read_bytes())["answer_cases"]
SCORES = choose_scores(None, members=False, samples=True)


class TableNLI:
    """Answers from a case's matrices, and keeps the pairs that it was asked."""

    def __init__(self, case):
        self.case, self.asked = case, []

    def __call__(self, pairs):
        self.asked += pairs
        index = {s["text"]: i for i, s in enumerate(self.case["samples"], 1)}
        cells = [
            [self.case[m][index[a]][index[b]] for m in ("entail", "contradict")] for a, b in pairs
        ]
        return {p: np.array([e, 1 - e - c, c]) for p, (e, c) in zip(pairs, cells, strict=True)}


def gather(case, needs):
    def completion(entry):
        log_probs = np.array([entry["token_logprobs"]], np.float32)
        return Completion(entry["text"], (), log_probs, entry.get("token_entropies"), False, None)

    samples, nli = [completion(sample) for sample in case["samples"]], TableNLI(case)
    found = {"answer": completion(case["greedy"]), "samples": samples}
    evidence = Evidence(
        {"question": case["question"]}, found | {"texts": [s.text for s in samples]}
    )
    [evidence] = add_meanings([evidence], lambda: nli, needs, with_question=False)
    return evidence, nli.asked


@pytest.mark.parametrize("case", [c for c in CASES if len(c["samples"]) > 1], ids=lambda c: c["id"])
def test_every_score_has_its_known_value(case):
    evidence, asked = gather(case, {"entailment", "meanings"})
    expected = {score.name: case["expected"][score.name]["value"] for score in SCORES}
    assert make_record(evidence, SCORES)["scores"] == pytest.approx(expected, rel=1e-4, abs=1e-4)
    distinct = len(set(evidence["texts"]))
    assert len(asked) == distinct * (distinct - 1)

    alone, fewer = gather(case, {"meanings"})
    assert alone["meanings"].tolist() == case["expected"]["cluster_ids"]["value"]
    assert len(fewer) < len(asked) or distinct <= 2


def test_one_sample_has_no_spread_to_report():
    evidence, _ = gather(
        next(c for c in CASES if c["id"] == "one_sample"), {"meanings", "entailment"}
    )
    record = make_record(evidence, SCORES)
    assert record["scores"]["semantic_entropy"] is None
    assert "at least 2" in record["errors"]["eigv"]
    assert record["scores"]["predictive_entropy"] > 0


def test_a_value_that_is_not_finite_becomes_null_with_a_reason():
    evidence, _ = gather(CASES[0], ())
    evidence["answer"].log_probs[:] = np.nan
    record = make_record(evidence, SCORES[:1])
    assert record["scores"] == {"sequence_nll": None}
    assert "not finite" in record["errors"]["sequence_nll"]
