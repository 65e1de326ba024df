"""ExecuTorch programs (.pte): lowering a module to one, reading one, and running one on this machine."""
