"""Where a candidate runs: in this process, or in a worker."""
