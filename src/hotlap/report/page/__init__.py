"""Self-contained HTML reports: no script, no network."""
