"""A classifier made of stock NNX layers only, as a user would write it."""

from flax import nnx


class Transformer(nnx.Module):
    def __init__(self, *, dropout=0.0, width=8, classes=3, rngs):
        self.embed = nnx.Embed(11, width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2, width, dropout_rate=dropout, decode=False, rngs=rngs
        )
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(width, 2 * width, rngs=rngs),
            nnx.gelu,
            nnx.Dropout(dropout, rngs=rngs),
            nnx.Linear(2 * width, width, rngs=rngs),
        )
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        x = self.norm(x + self.attention(x))
        return self.head((x + self.mlp(x)).mean(-2))
