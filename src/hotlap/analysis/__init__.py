"""Benchmarking, comparing and inspecting models, with no search."""
