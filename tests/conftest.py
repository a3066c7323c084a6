import jax
import pytest

from bayes_uq.api.loading import load

# The models are tiny, so nearly all of the time goes into compiling.
jax.config.update("jax_disable_most_optimizations", True)
# The references are float32, which an accelerator would round in the tests' own models.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_meshes.py")


@pytest.fixture(scope="session")
def lm():
    """A random two-layer chat model with a context of 256 tokens."""
    return load("tests/data/checkpoints/smollm2", dtype="float32")
