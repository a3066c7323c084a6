"""Text from a model, with the probabilities behind it."""
