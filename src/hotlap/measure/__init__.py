"""Error, timing and statistics: one harness for every command."""
