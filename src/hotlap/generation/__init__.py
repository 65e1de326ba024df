"""Speeding up `generate` of a transformers model."""
