"""Packages models that were trained elsewhere: an ONNX file, a fitted estimator, or equations in task.yaml."""
