"""The ``torch-ethosu`` command: its arguments, its subcommands, and the files that it reads.

May import: anything but scripts.
"""

from torch_ethosu.scripts.cli.entry import main

__all__ = ["main"]
