"""Generates a C library from a ``.pte``. See docs/library.md.

``importer`` makes a graph of a method, with C from ``operators`` for each CPU operator. ``memory``
places its buffers in one arena, ``source`` fills the ``templates``, and ``folder`` writes them.
"""

from .folder import (
    Library,
    LibrarySizes,
    check_folder,
    generate,
    library_sizes,
    save_library,
)
from .graph import UnsupportedProgram

__all__ = [
    "Library",
    "LibrarySizes",
    "UnsupportedProgram",
    "check_folder",
    "generate",
    "library_sizes",
    "save_library",
]
