"""PyTorch itself as a runtime: eager mode, Inductor, AOTInductor and CUDA graphs. Start at backend.py."""
