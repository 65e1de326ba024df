"""A PyTorch module as a source. Importing this package loads no torch; its modules do."""
