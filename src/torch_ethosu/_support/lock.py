"""The lock that makes compiles in several threads take turns."""

from __future__ import annotations

import threading

#: Held around all that uses process-wide state: tracing, the random generator and warning filters.
TORCH_STATE = threading.RLock()
