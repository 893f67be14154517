"""Generates a C library from a ``.pte``. See docs/library.md.

``importer`` makes a graph of each method, with C from ``operators`` for each CPU operator.
``memory`` places their buffers in one arena, ``source`` fills the ``templates``, and ``folder``
writes them. ``streams`` edits command streams, so that state and weights need no second copy.
"""

from .folder import (
    Library,
    LibrarySizes,
    SelfTestInputs,
    check_folder,
    generate,
    library_sizes,
    methods_of,
    save_library,
)
from .graph import UnsupportedProgram

__all__ = [
    "Library",
    "LibrarySizes",
    "SelfTestInputs",
    "UnsupportedProgram",
    "check_folder",
    "generate",
    "library_sizes",
    "methods_of",
    "save_library",
]
