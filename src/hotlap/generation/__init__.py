"""Speeding up `generate` of a transformers model."""

MANIFEST = "generator.json"
"""Of a saved generator. It is named here since the modules below need transformers."""
