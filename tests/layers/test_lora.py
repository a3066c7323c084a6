import jax
import numpy as np
from flax import nnx

from bayes_uq.layers.lora import LoRA


def test_lora_on_an_attention_output_equals_the_merged_kernel():
    layer = nnx.LinearGeneral((2, 3), 5, axis=(-2, -1), rngs=nnx.Rngs(0))
    adapted = LoRA(layer, rank=2, alpha=4, key=jax.random.key(0))
    x = jax.random.normal(jax.random.key(1), (4, 2, 3))
    np.testing.assert_array_equal(adapted(x), layer(x))
    adapted.b[...] = jax.random.normal(jax.random.key(2), (2, 5))
    merged = layer.kernel[...] + 2 * np.einsum("hdr,ro->hdo", adapted.a[...], adapted.b[...])
    np.testing.assert_allclose(adapted(x), np.einsum("bhd,hdo->bo", x, merged), atol=1e-5)
