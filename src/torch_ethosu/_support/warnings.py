"""Keeps the warnings of our dependencies that do not concern the user out of their sight."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def without_torch_warnings() -> Iterator[None]:
    """Hides PyTorch's and ExecuTorch's warnings about their own code, or about what we handle."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        # The partitioner marks written buffers, so that they keep their initial value.
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        yield
