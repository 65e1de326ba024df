"""A Hugging Face repository, made into an ONNX file and its preprocessing."""
