"""PyTorch itself as a runtime: eager mode, Inductor, AOTInductor and CUDA graphs.

These recipes start from a live module and not from an ONNX file, so the package is not among the ONNX backends.
"""

NAME = "pytorch"
