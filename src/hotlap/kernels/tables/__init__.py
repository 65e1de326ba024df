"""Timing tables: reading them, and telling problem from configuration from measurement."""
