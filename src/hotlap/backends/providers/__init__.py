"""ONNX Runtime's execution providers: which drives what, what to send it, and proof that it did the work."""
