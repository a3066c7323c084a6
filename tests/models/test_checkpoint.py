import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import errors
from safetensors.numpy import save_file

from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.models.activations import ACTIVATIONS
from bayes_uq.models.checkpoint import check_options, open_checkpoint
from bayes_uq.models.filling import fill

ROOT = Path(__file__).parents[1] / "data" / "checkpoints"


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(ROOT / "llama3", tmp_path / "llama3")


def test_reads_bfloat16_tensors_from_all_shards():
    checkpoint = open_checkpoint(ROOT / "llama3")
    weight_map = checkpoint.read_json("model.safetensors.index.json")["weight_map"]
    assert len(set(weight_map.values())) > 1
    assert checkpoint.tensor_names == set(weight_map)
    for name, shard in weight_map.items():
        assert checkpoint.tensor(name).dtype == jnp.bfloat16
        assert checkpoint.tensor(name).tobytes() in (ROOT / "llama3" / shard).read_bytes()
    assert checkpoint.generation_config["eos_token_id"] == [1, 2]
    assert open_checkpoint(ROOT / "bert").generation_config == {}
    with pytest.raises(InputError, match="no tensor 'nothing'"):
        checkpoint.tensor("nothing")


def test_fingerprint_follows_weights_and_config_but_not_place_or_sharding(sharded):
    original = open_checkpoint(ROOT / "llama3")
    tensors = {name: original.tensor(name) for name in original.tensor_names}
    save_file(tensors, sharded / "model.safetensors")
    assert open_checkpoint(sharded).fingerprint == original.fingerprint

    tensors["model.layers.1.self_attn.v_proj.weight"] *= 2
    save_file(tensors, sharded / "model.safetensors")
    tuned = open_checkpoint(sharded).fingerprint
    (sharded / "config.json").write_text(json.dumps(original.config | {"rope_theta": 7}))
    assert len({original.fingerprint, tuned, open_checkpoint(sharded).fingerprint}) == 3


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("model-00002*", Path.unlink, "lacks the shard model-00002"),
        ("model-00002*", lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        ("model-00002*", lambda path: path.write_text("version https://git-lfs"), "truncated"),
        ("*.index.json", lambda path: path.rename(path.with_name("pytorch_model.bin")), "Pickled"),
        ("config.json", Path.unlink, "no config.json"),
        ("config.json", lambda path: path.write_text("{"), "not valid JSON"),
    ],
)
def test_damaged_folders_are_refused(sharded, pattern, damage, message):
    damage(next(sharded.glob(pattern)))
    with pytest.raises(InputError, match=message):
        open_checkpoint(sharded)


def test_quantised_tensors_are_refused(sharded):
    save_file({"weight": np.ones(2, np.int8)}, sharded / "model.safetensors")
    with pytest.raises(InputError, match="Quantised"):
        open_checkpoint(sharded).tensor("weight")


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="not a folder"):
        open_checkpoint(str(tmp_path / "absent"))


def test_a_cached_model_opens_without_asking_the_hub(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(ROOT / "gpt2", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", lambda *_, **__: pytest.fail("asked"))
    assert open_checkpoint("someone/tiny").fingerprint == open_checkpoint(ROOT / "gpt2").fingerprint


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.HfHubHTTPError, "could not be downloaded"),
    ],
)
def test_the_hubs_refusals_are_input_errors(error, message, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise error("no", response=SimpleNamespace(headers={}, request=None, status_code=403))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", refuse)
    with pytest.raises(InputError, match=message):
        open_checkpoint("someone/tiny")


@pytest.mark.parametrize(
    "option", [{"quantization_config": {}}, {"auto_map": {"a": "b"}}, {"pruned_heads": {"0": [1]}}]
)
def test_options_that_no_family_implements_are_refused_by_name(option):
    check_options({"pruned_heads": {}, "act": "relu"}, {"act": ("relu",), "absent": (1,)})
    with pytest.raises(InputError, match=next(iter(option))):
        check_options(option, {})


def test_fill_goes_by_path_and_checks_shapes():
    abstract = nnx.eval_shape(lambda: nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))
    values = {"layers.0.kernel": np.arange(6.0).reshape(3, 2).T, "layers.0.bias": np.ones(3)}
    layer = fill(abstract, values.get, jnp.bfloat16).layers[0]
    assert layer.kernel[...].dtype == jnp.bfloat16
    assert layer.kernel[...].tolist() == [[0, 2, 4], [1, 3, 5]]
    assert fill(abstract, values.get, None).layers[0].bias[...].dtype == jnp.float32
    with pytest.raises(InputError, match=r"layers.0.bias have shape \(4,\).*\(3,\)"):
        fill(abstract, (values | {"layers.0.bias": np.ones(4)}).get, None)


def test_gelu_is_the_exact_one():
    x = jnp.linspace(-8, 8, 101)
    np.testing.assert_allclose(ACTIVATIONS["gelu"](x), jax.nn.gelu(x, approximate=False), atol=2e-6)


def test_choose_dtype(monkeypatch):
    assert choose_dtype("bfloat16") == jnp.bfloat16
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert choose_dtype(None) == jnp.bfloat16
    with pytest.raises(InputError, match="float16"):
        choose_dtype("float16")
