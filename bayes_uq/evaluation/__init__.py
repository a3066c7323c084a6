"""Judging scores against what is known to be right."""
