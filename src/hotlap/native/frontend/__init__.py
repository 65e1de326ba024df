"""From an ONNX graph to a program of fused nodes. Only a search imports this, so a load needs no ONNX."""
