"""What the user names as a model: an ONNX file, a plan, a PyTorch module or an ExecuTorch program."""
