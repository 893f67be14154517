"""Passes over the IR. Each keeps the values that a graph computes."""
