"""Our own warning classes, and a filter for our dependencies' warnings that concern no user."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator


class FallbackWarning(UserWarning):
    """Some operators run on the CPU."""


class UnmatchedSelectionWarning(FallbackWarning):
    """An entry of ``keep_on_cpu`` matches no operator."""


class AccuracyWarning(UserWarning):
    """The program runs, but quantization may change what a part of it means."""


@contextlib.contextmanager
def without_torch_warnings() -> Iterator[None]:
    """Hides PyTorch's and ExecuTorch's warnings about their own code, or about what we handle."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        # The partitioner marks written buffers, so that they keep their initial value.
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        yield
