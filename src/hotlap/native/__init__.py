"""hotlap's own compiler for the CPU. docs/native.md follows a model through it."""
