"""Builds the image embedder of a bundle: loading weights, optional fine-tuning, and export to ONNX."""
