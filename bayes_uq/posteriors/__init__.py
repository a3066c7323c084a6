"""Distributions over a model's weights, behind one interface."""
