"""The ExecuTorch side: partitioning, the backend, and building the program around the delegates.

May import: _support, arm.bases, passes.ir, passes.fx, passes.legalize, passes.canonicalize,
passes.optimize, backends, backends.vela, backends.stream, backends.compiler.
"""

import torch_ethosu._support.dependencies
