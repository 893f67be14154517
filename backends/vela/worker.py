"""Runs as a child process, so that a crash in Vela cannot end the user's interpreter.

It reads pickled jobs from standard input and writes one pickled answer for each. It imports
nothing of ours, to start in a few milliseconds.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from typing import Any


def _rows(model: Any, name: str) -> list[dict[str, str]]:
    """Returns the rows of a table in Vela's debug database."""
    table = model.opt_database.tables.get(name)
    return [dict(zip(table.header, row, strict=False)) for row in table.data] if table else []


def _weight_bytes(model: Any) -> dict[str, int]:
    """Returns the bytes of encoded weights of each layer, by its id."""
    table = model.opt_database.tables.get("perf_debug")
    if not table:
        return {}
    key, weights = map(list(table.header).index, ("id", "weight_total_bytes"))
    return {row[key]: int(row[weights] or 0) for row in table.data}


def _compile(tosa: bytes, architecture: str, system: str, options: str) -> dict[str, Any]:
    from ethosu import regor

    model = regor.compile(architecture, tosa, "TOSA", system, options=options)
    operators = {row["id"]: int(row["ext_key"]) for row in _rows(model, "source")}
    sources = {row["id"]: operators.get(row["source_id"], -1) for row in _rows(model, "optimised")}
    queue, weights = _rows(model, "queue"), _weight_bytes(model)
    return {
        "commands": bytes(model.command_stream),
        "weights": bytes(model.read_only.data),
        "scratch": model.scratch.size,
        "fast_scratch": model.scratch_fast.size,
        "inputs": [(tuple(t.shape), t.element_size, t.address, t.region) for t in model.inputs],
        "outputs": [(tuple(t.shape), t.element_size, t.address, t.region) for t in model.outputs],
        "cycles": model.perf_report.totalCycles,
        "operations": len(queue),
        "kernels": [(int(row["offset"]), sources.get(row["optimised_id"], -1)) for row in queue],
        "layers": [
            (
                operators.get(row["source_id"], -1),
                row["operator"],
                int(row["op_cycles"]),
                int(row["staging_usage"]),
                int(row["mac_count"]),
                {key[:-3]: int(cycles) for key, cycles in row.items() if key.endswith("_ac")},
                weights.get(row["id"], 0),
            )
            for row in _rows(model, "perf")
        ],
    }


def _limit_memory() -> None:
    """Limits this process to half of the RAM, as Vela allocates without end on some graphs."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # not every system has the limit
        import resource

        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        resource.setrlimit(resource.RLIMIT_AS, (half, half))


def main() -> None:
    _limit_memory()
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Vela's own printing must not mix with the answers
        for job in pickle.load(sys.stdin.buffer):
            try:
                pickle.dump(_compile(*job), answers)
            except Exception as error:
                pickle.dump(str(error), answers)
            answers.flush()


if __name__ == "__main__":
    sys.path[0:1] = sys.argv[1:]  # the parent's path, in place of this folder
    main()
