"""Importing this loads ExecuTorch and torchao quietly, and checks the private APIs that we use.

They print their notices only as they first load. So a module that imports either at its top
imports this one before, unless the ``__init__.py`` of its folder does.
"""

from torch_ethosu._support import compat
from torch_ethosu._support.warnings import without_import_noise

with without_import_noise():
    compat.check_private_apis()
