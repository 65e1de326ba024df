"""Sources, signatures and samples."""
