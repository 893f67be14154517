"""Quantization configs, and the annotation of a model with them."""
