"""ONNX in, ONNX out: tracing, simplifying, lowering to a precision, and storing."""
