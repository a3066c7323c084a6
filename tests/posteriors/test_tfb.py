import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from scipy.special import log_softmax

import bayes_uq as bq
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.requests import Continuation, Request
from tests.posteriors.conjugate import KEY
from tests.posteriors.gaussian_oracles import (
    A,
    B,
    bayesianised,
    noise_is_isotropic_and_just_within_tolerance,
)

ADAPTERS = "tests/data/adapters"


@pytest.mark.parametrize(
    ("a", "b"), [(A @ [[2, 1], [0, 3]], np.linalg.solve([[2, 1], [0, 3]], B)), (A, B[[0, 0]])]
)
def test_the_noise_ignores_how_the_adapter_is_factorised_and_its_unused_directions(a, b):
    noise_is_isotropic_and_just_within_tolerance(a, b)


def test_it_says_when_no_noise_passes_and_when_there_is_no_adapter():
    with pytest.warns(UserWarning, match="all members agree"):
        assert bayesianised(A, B, draws=2000, bounds=(1, 2))[1].diagnostics()["std"] == 0
    with pytest.raises(bq.InputError, match="untrained"):
        bayesianised(A, 0 * B)


@pytest.mark.parametrize("name", ["gpt2", "smollm2"])
def test_an_adapter_gives_the_logits_of_peft(name):
    lm = bq.load(f"tests/data/checkpoints/{name}", dtype="float32")
    expected = load_file(f"{ADAPTERS}/{name}/expected.safetensors")
    logits = bq.predict(bq.load_peft(f"{ADAPTERS}/{name}", lm), expected["ids"], key=KEY)
    assert_allclose(logits[0], expected["logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"rank_pattern": {"v_proj": 4}}, "rank_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"a_future_option": 1}, "a_future_option"),
        ({"r": 4}, "With r=4"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(lm, tmp_path, change, message):
    path = shutil.copytree(f"{ADAPTERS}/smollm2", tmp_path / "copy") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(bq.InputError, match=message):
        bq.load_peft(path.parent, lm)


def test_another_models_adapter_and_an_empty_folder_are_refused(lm, tmp_path):
    with pytest.raises(bq.InputError, match="own base model"):
        bq.load_peft(f"{ADAPTERS}/gpt2", lm)
    with pytest.raises(bq.InputError, match="saved by PEFT"):
        bq.load_peft(tmp_path, lm)


def test_a_posterior_around_an_adapter_decodes_and_loads_on_the_base_alone(lm, tmp_path):
    ids = np.random.default_rng(0).integers(3, 300, (4, 5))
    posterior = bq.around(bq.load_peft(f"{ADAPTERS}/smollm2", lm), bq.tfb(tolerance=0.1))
    posterior = bq.fit(posterior, (ids, ids), likelihood="next_token", key=KEY, steps=0)
    logits = bq.predict(posterior, ids, key=KEY, members=2)
    assert np.abs(logits[0] - logits[1]).max() > 1e-3
    request = Request(tuple(ids[0, :2]), (Continuation(given=tuple(ids[0, 2:])),), 3)
    [(decoded,)] = Engine(posterior, key=KEY, members=2).run([request], Sampling())
    forced = log_softmax(logits[:, 0], -1)[:, [1, 2, 3], ids[0, 2:]]
    assert_allclose(decoded.log_probs, forced, atol=1e-3)
    bq.save_posterior(posterior, tmp_path)
    assert_array_equal(bq.predict(bq.load_posterior(tmp_path, lm), ids, key=KEY, members=2), logits)
