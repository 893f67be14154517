"""``torch-ethosu compile``, under the module path of ExecuTorch's script for the Arm backend."""

import sys

from torch_ethosu.scripts.cli import main

if __name__ == "__main__":
    sys.exit(main(["compile", *sys.argv[1:]]))
