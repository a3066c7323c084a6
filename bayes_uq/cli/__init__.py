"""The bayes-uq command: arguments, progress and tables."""
