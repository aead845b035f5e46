"""Graphs as ONNX messages: standard ones for other tools, and our own for .kiln files."""
