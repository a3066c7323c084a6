"""What gets wrapped around a Flax layer, and the selector that says where."""
