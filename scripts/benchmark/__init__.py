"""Compares this backend with ``executorch.backends.arm`` and with the TFLite route."""
