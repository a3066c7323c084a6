"""Tasks that put uncertainty to work, one a file."""
