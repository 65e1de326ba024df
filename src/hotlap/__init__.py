"""Find the fastest correct way to run a model on the hardware at hand, prove it, and keep it."""

__version__ = "0.1.0"
