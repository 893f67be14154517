"""Compiles the samples that PyTorch ships for its own operator and module tests."""
