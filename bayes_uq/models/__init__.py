"""Pretrained transformers in Flax NNX, and their checkpoints and tokenisers."""
