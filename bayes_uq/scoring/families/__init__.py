"""The scores, a file for each family."""
