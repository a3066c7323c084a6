"""The named scores, from evidence to record, on cases with known values."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.generation.local import Local
from bayes_uq.generation.requests import Completion
from bayes_uq.measures import graph, semantic, votes
from bayes_uq.measures.forecast import forecast_entropy
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.gathering import Desk, gather
from bayes_uq.scoring.planning import make_plan
from bayes_uq.scoring.records import make_record
from bayes_uq.scoring.settings import Settings

DATA = json.loads(Path("tests/data/answer_scores.json").read_bytes())
CASES = {case["id"]: case for case in DATA["answer_cases"] + DATA["other_cases"]}
approx = partial(pytest.approx, rel=1e-4, abs=1e-4)

# fmt: off
SAME = [
    "sequence_nll", "mean_nll", "perplexity", "mean_token_entropy", "token_sar", "sar", "eigv",
    "predictive_entropy", "semantic_entropy", "discrete_semantic_entropy", "num_semantic_sets",
    "degree", "eccentricity",
]
RENAMED = {
    "negative_pmi": "negative_mean_pmi", "cocoa_nll": "cocoa_msp", "cocoa_mean_nll": "cocoa_ppl",
    "cocoa_entropy": "cocoa_mte", "length_normalised_entropy": "length_normalised_pe",
    "num_meanings": "num_clusters", "sentence_sar": "sent_sar", "kernel_entropy": "kle",
    "soft_kernel_entropy": "kle_soft", "luq": "luq_whole_answer",
    **{f"{name}_contradiction": f"{name}_contra" for name in ("eigv", "degree", "eccentricity")},
    **{name: name for name in SAME},
}
COMPLEMENTS = {
    "semantic_sparsity": "semantic_density", "mismatch_rate": "repetition",
    "distinct_share": "diversity", "observed_inconsistency": "observed_consistency",
    "lexical_distance": "lexical_similarity",
}
# fmt: on


def expected(case, name):
    return CASES[case]["expected"][name]["value"]


def run(found, scores, *, row=None, nli_input="answers", **desks):
    """The record, from evidence that is given and from functions that stand in for the models."""
    settings = Settings(scores=scores, nli_input=nli_input)
    plan = make_plan(settings, Local.abilities, members=False)
    tools = {name: Desk(partial(map, serve), remember=True) for name, serve in desks.items()}
    tools = {"nli": None, "similarity": None, "settings": settings} | tools
    evidence = Evidence(row or {"question": ""}, found)
    [evidence] = gather([evidence], plan.steps, tools, first_batch=1)
    return make_record(evidence, plan.scores)


def run_case(name, scores):
    case, asked = CASES[name], []
    entries = [case["greedy"], *case["samples"]]
    index = {entry["text"]: place for place, entry in enumerate(entries)}
    completion, *draws = (
        Completion(e["text"], (), np.float32([e["token_logprobs"]]), e.get("token_entropies"))
        for e in entries
    )
    relevance, *others = (1 - np.array(entry["token_similarity"]) for entry in entries)

    def cell(matrix, pair):
        return case[matrix][index[pair[0]]][index[pair[1]]]

    def nli(pair):
        asked.append(pair)
        entail, contradict = cell("entail", pair), cell("contradict", pair)
        return np.array([entail, 1 - entail - contradict, contradict])

    found = {
        "answer": completion.text,
        "samples": [draw.text for draw in draws],
        "completion": completion._replace(entropies=np.array(completion.entropies)),
        "draws": draws,
        "relevance": relevance,
        "sample_relevance": others,
        "unprompted_log_probs": np.array(case["greedy"]["token_logprobs_no_prompt"]),
    }
    return run(found, scores, nli=nli, similarity=partial(cell, "similarity")), asked


@pytest.mark.parametrize("case", [c["id"] for c in DATA["answer_cases"] if len(c["samples"]) > 1])
def test_every_score_has_its_known_value(case):
    wanted = {ours: expected(case, theirs) for ours, theirs in RENAMED.items()}
    wanted |= {ours: 1 - expected(case, theirs) for ours, theirs in COMPLEMENTS.items()}
    record, asked = run_case(case, list(wanted))
    assert record["scores"] == approx(wanted)
    assert len(asked) == len(set(asked))

    alone, fewer = run_case(case, "num_meanings")
    assert alone["score_details"]["meanings"] == expected(case, "cluster_ids")
    assert len(fewer) < len(asked) or len(set(record["samples"])) <= 2

    entail = np.array(CASES[case]["entail"])[1:, 1:]
    for measure in (graph.degree_confidence, graph.eccentricity_confidence):
        assert measure(entail).tolist() == approx(expected(case, measure.__name__))


def test_one_sample_has_no_spread_to_report_but_can_be_compared_with_the_answer():
    record, _ = run_case("one_sample", "semantic_entropy,eigv,luq,lexical_distance,cocoa_nll")
    assert [name for name, value in record["scores"].items() if value is not None] == ["cocoa_nll"]
    assert record["scores"]["cocoa_nll"] == approx(expected("one_sample", "cocoa_msp"))
    assert "at least 2" in record["errors"]["eigv"]


def test_the_answer_is_a_node_of_its_own_graph():
    record, _ = run_case("greedy_outvoted", "answer_degree,answer_degree_jaccard,degree_jaccard")
    entail = np.array(CASES["greedy_outvoted"]["entail"])
    # Among "Nile" twice, "the Nile" and "river Nile": four pairs at 1/2, one at 1 and one at 1/3.
    overlap = (4 + 2 * (2 + 1 + 1 / 3)) / 16
    assert list(record["scores"].values()) == approx(
        [1 - (entail[0] + entail[:, 0]).mean() / 2, 0.8, 1 - overlap]
    )


def test_a_value_that_is_not_finite_becomes_null_with_a_reason():
    completion = Completion("a", log_probs=np.array([[np.nan]]), pieces=("a",))
    record = run({"answer": "a", "completion": completion}, "mean_nll")
    assert record["scores"] == {"mean_nll": None}
    assert "not finite" in record["errors"]["mean_nll"]
    json.dumps(record, allow_nan=False)


def test_ccp_compares_each_alternative_in_its_context():
    case, labels = CASES["ccp"], {}
    listed = [
        [(f" {'xy'[t]}{k}", np.log(p)) for k, p in enumerate(probs)]
        for t, probs in enumerate(case["alternative_probs"])
    ]
    for t, k in np.ndindex(2, 4):
        chosen, other = ("Q?" + " x0" * t + listed[t][i][0] for i in (0, k))
        labels[chosen, other] = case["nli_chosen_to_alternative"][t][k]
        labels[other, chosen] = case["nli_alternative_to_chosen"][t][k]
    log_probs = np.array([[position[0][1] for position in listed]])
    completion = Completion("x0 y0", (), log_probs, pieces=(" x0", " y0"), alternatives=listed)
    record = run(
        {"answer": "x0 y0", "completion": completion},
        "ccp_complement",
        row={"question": "Q?"},
        nli_input="question",
        nli=lambda pair: np.eye(3)[["entail", "neutral", "contra"].index(labels[pair])],
    )
    assert record["scores"]["ccp_complement"] == approx(1 - expected("ccp", "ccp"))


def test_a_token_is_removed_by_its_position_and_a_split_character_counts_whole():
    similar = {"Q 東 ab": 0.9, "Q ab ab": 0.6, "Q ab 東": 1.0, "Q ab 東 ab": 1.0}
    pieces, log_probs = ("ab", "", " 東", " ab", ""), -np.array([[1.0, 2, 3, 4, 5]])
    record = run(
        {"answer": "", "completion": Completion("", log_probs=log_probs, pieces=pieces)},
        "token_sar",
        row={"question": "Q"},
        similarity=lambda pair: similar[pair[1]],
    )
    assert record["scores"]["token_sar"] == approx((0.1 * 1 + 0.4 * 2 + 0.4 * 3) / 0.9)


def test_conditional_pmi_counts_the_unprompted_term_at_unsure_tokens_only():
    completion = Completion("", (), np.array([[-1.0, -0.01]]), np.array([0.5, 0.05]))
    found = {"answer": "", "completion": completion, "unprompted_log_probs": np.array([-2, -9])}
    record = run(found, "negative_conditional_pmi")
    assert record["scores"]["negative_conditional_pmi"] == approx((1.01 - 2 * 3.599) / 2)


def test_an_unjudged_claim_is_counted_and_a_long_sample_gives_its_best_sentence():
    support = {"Один.": 0.9, "三。": 0.5}

    def nli(pair):
        premise, claim = pair
        if premise == "Far. Too long." or claim not in support:
            return InputError("Too long.")
        entail = support[claim] if premise == "Far." else 0.0
        return np.array([entail, 0, 1 - entail]) / 2 + [0, 0.5, 0]

    row = {"question": "", "answer": " Один. Two!\n三。"}
    found = {"answer": row["answer"].strip(), "samples": ["Far. Too long."]}
    record = run(found, "selfcheck_nli,worst_claim", row=row, nli=nli)
    assert record["scores"] == approx({"selfcheck_nli": 0.3, "worst_claim": 0.5})
    details = record["score_details"]
    assert "1 of 3 claims failed" in details["notes"]["selfcheck_nli"]
    spans = [(row["answer"][c["start"] : c["end"]], c["doubt"]) for c in details["claims"]]
    assert spans == [("Один.", 0.1), ("Two!", None), ("三。", 0.5)]


def test_eigenscore_avg_conf_and_pair_rank():
    for case in ("eigenscore_spread", "eigenscore_identical"):
        found = semantic.eigenscore(np.array(CASES[case]["embeddings"]))
        assert found == approx(expected(case, "eigenscore"))
    large = np.tile(np.random.default_rng(0).normal(size=960) * 100, (10, 1))
    exact = (np.log(10 * large[0].var() * 960) + 9 * np.log(0.001)) / 10
    assert semantic.eigenscore(large) == pytest.approx(exact, abs=0.01)

    case = CASES["avg_conf"]
    found = votes.average_confidence([*map("AB".index, case["answers"])], case["confidences"], 2)
    assert found == approx(expected("avg_conf", "avg_conf"))
    rankings = [[*map("ABC".index, ranking)] for ranking in CASES["pair_rank"]["rankings"]]
    assert votes.pair_rank(rankings, 3) == approx(expected("pair_rank", "pair_rank"))
    assert votes.pair_rank([[0]] * 4, 2, pseudo_count=0.5) == approx([0.9, 0.1])


def test_the_forecast_of_one_more_sample_has_its_closed_form():
    theta = np.geomspace(0.1, 100, 31)
    new = np.average(theta / (theta + 2), weights=1 / (theta + 1))  # after two that agree
    split = np.log(3) - 2 / 3 * np.log(2)
    exact = new * split, np.sqrt(new * (1 - new)) * split
    assert forecast_entropy((2,), 3) == pytest.approx(exact, abs=0.02)
