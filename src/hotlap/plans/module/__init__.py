"""Serving a plan that was made from a PyTorch module."""
