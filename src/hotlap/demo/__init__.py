"""The demo that the README runs: `python -m hotlap.demo`."""
