"""``torch-ethosu inspect``. It imports neither torch nor ExecuTorch."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from dataclasses import asdict

from torch_ethosu._report import words
from torch_ethosu.runtime.summary import Step, Summary, summarize

FORMAT_VERSION = 1


def _bytes(number: int) -> str:
    return f"{number:,} bytes" + (f" ({words.size(number)})" if number >= 1024 else "")


def _work(step: Step) -> str:
    parts = {"commands": step.commands, "weights": step.weights, "scratch": step.scratch}
    sizes = [f"{name} {words.size(size)}" for name, size in parts.items() if size is not None]
    return step.operator or ", ".join(sizes) or "a delegate"


def _text(summary: Summary) -> str:
    rows = [
        ("Target", ", ".join(summary.targets) or "none: it has no Ethos-U delegate"),
        ("File", _bytes(summary.file_size)),
        *words.ports(summary.inputs, summary.outputs),
    ]
    if summary.oldest_executorch:
        needs = f"{summary.oldest_executorch} or later, for {summary.oldest_executorch_reason}"
        rows.insert(2, ("ExecuTorch", needs))
    operators = [(name,) for name in summary.operators or ["none"]]
    steps = []
    for step, run in itertools.groupby(summary.steps):
        times = len(list(run))
        steps.append((step.runs_on, f"{_work(step)}, {times} times" if times > 1 else _work(step)))
    fast = summary.fast_scratch
    memory = [(f"Planned arena {i}", _bytes(n)) for i, n in enumerate(summary.planned_arenas)]
    if summary.targets:
        memory += [
            ("Scratch", f"{_bytes(summary.scratch)}, from the temp allocator"),
            ("Fast scratch", "not recorded by its compiler" if fast is None else _bytes(fast)),
        ]
    return "\n".join(
        [
            *words.columns(rows, "<<"),
            *("", "Steps", *words.columns(steps, "<<", "  ")),
            *("", "Operators that the firmware registers", *words.columns(operators, "<", "  ")),
            *("", "Memory that the firmware provides", *words.columns(memory, "<<", "  ")),
        ]
    )


def main(arguments: Namespace) -> None:
    summary = summarize(arguments.program, arguments.method)
    if arguments.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **asdict(summary)}, indent=1))
    else:
        print(_text(summary))
