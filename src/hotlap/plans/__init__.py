"""The plan format, the cache, and the Model that a plan becomes."""
