"""Runs the command line as ``python -m torch_ethosu.scripts.cli``."""

import sys

from torch_ethosu.scripts.cli import main

sys.exit(main())
