"""One module per runtime, imported on first use. Other packages add theirs in the entry-point group hotlap.backends."""
