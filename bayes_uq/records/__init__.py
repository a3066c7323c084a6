"""Users' files: reading rows, and writing and resuming results."""
