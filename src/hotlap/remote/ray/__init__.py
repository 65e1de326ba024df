"""A Ray cluster as a target."""
