"""Keeps PyTorch from aborting when a forked process first takes a gradient."""

from __future__ import annotations

import multiprocessing
import os

import torch

#: The process in which PyTorch's thread pool is known to be whole.
_whole_in: int | None = None if multiprocessing.parent_process() else os.getpid()


def prepare_autograd() -> None:
    """Rebuilds PyTorch's thread pool if this process was forked. Call it before a backward pass.

    PyTorch rebuilds the pool at its first use after a fork, and without a lock. A CUDA build starts
    a thread for each device in the first backward pass, all of which use the pool at once if the
    user has set the number of threads. One that loses the race aborts the process.
    """
    global _whole_in
    if _whole_in != os.getpid():
        torch.set_num_threads(torch.get_num_threads())
        _whole_in = os.getpid()
