"""Turns PyTorch operators into the IR, by one rule for each."""
