"""Our own warning classes, and filters for what our dependencies print that concerns no user."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator


class FallbackWarning(UserWarning):
    """Some operators run on the CPU."""


class UnmatchedSelectionWarning(FallbackWarning):
    """An entry of ``keep_on_cpu``, or a name given to the quantizer, matches no operator."""


class AccuracyWarning(UserWarning):
    """The program runs, but quantization may change what a part of it means."""


@contextlib.contextmanager
def _keeping_the_root_logger() -> Iterator[None]:
    """Removes the handler that ExecuTorch's ``logging.debug`` adds if logging is not set up."""
    was_set_up = bool(logging.root.handlers)
    try:
        yield
    finally:
        for handler in [] if was_set_up else logging.root.handlers[:1]:
            if type(handler) is logging.StreamHandler and logging.root.level == logging.WARNING:
                logging.root.removeHandler(handler)


@contextlib.contextmanager
def _logging_from(level: int, *names: str) -> Iterator[None]:
    """Hides what these loggers say below a level, and leaves their own levels alone."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= level

    with contextlib.ExitStack() as filters:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_shown)
            filters.callback(logger.removeFilter, is_shown)
        yield


@contextlib.contextmanager
def without_fake_tensor_logs() -> Iterator[None]:
    """Hides the traceback that a call on fake tensors logs before it raises. We catch many."""
    with _logging_from(logging.CRITICAL, "torch._subclasses.fake_tensor"):
        yield


@contextlib.contextmanager
def without_torch_warnings() -> Iterator[None]:
    """Hides PyTorch's and ExecuTorch's warnings about their own code, or about what we handle."""
    with warnings.catch_warnings(), _keeping_the_root_logger():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        # The partitioner marks written buffers, so that they keep their initial value.
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        for module in (r"executorch\.", r"importlib\.resources"):
            warnings.filterwarnings("ignore", category=DeprecationWarning, module=module)
        yield


@contextlib.contextmanager
def without_import_noise() -> Iterator[None]:
    """Hides what ExecuTorch and torchao print as they load. No code of the user's may run in it.

    torchao and the FLOP counter log the GPU kernels that they lack, and pytree how it is called.
    """
    loggers = ("torchao", "torch.utils._pytree", "torch.utils.flop_counter")
    with warnings.catch_warnings(), _logging_from(logging.ERROR, *loggers):
        warnings.simplefilter("ignore")
        yield
