"""Speeding up `generate` of a transformers model."""

MANIFEST = "generator.json"
STAGES = ("decoder/model.json", "decoder/model.bin", "encoder/model.json", "encoder/model.bin")
"""All the files that a saved generator may hold. They are named here since the modules below need transformers."""
