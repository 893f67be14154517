"""Tests of the generated C library."""
