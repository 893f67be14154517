"""``torch-ethosu inspect``. It imports neither torch nor ExecuTorch."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from dataclasses import asdict

from torch_ethosu._report import words
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.runtime.summary import Step, Summary, combined, summarize, summarize_methods

FORMAT_VERSION = 1


def _bytes(number: int) -> str:
    return f"{number:,} bytes" + (f" ({words.size(number)})" if number >= 1024 else "")


def _work(step: Step) -> str:
    parts = {"commands": step.commands, "weights": step.weights, "scratch": step.scratch}
    sizes = [f"{name} {words.size(size)}" for name, size in parts.items() if size is not None]
    return step.operator or ", ".join(sizes) or "a delegate"


def _text(summary: Summary, shares_state: bool) -> str:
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
    if shares_state and len(memory) == 2:
        memory[1] = memory[1][0], f"{memory[1][1]}, the state: one arena for all methods"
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
    methods = {} if arguments.method else summarize_methods(arguments.program)
    if not methods:
        name = arguments.method or "forward"
        methods = {name: summarize(arguments.program, name)}
    if arguments.json:
        first = next(iter(methods.values()))
        whole = (
            methods.get("forward", combined(list(methods.values()))) if len(methods) > 1 else first
        )
        content = {"format_version": FORMAT_VERSION, **asdict(whole)}
        if len(methods) > 1:
            content["methods"] = {name: asdict(each) for name, each in methods.items()}
        print(json.dumps(content, indent=1))
        return
    shares_state, texts = read_pte(arguments.program).shares_state, []
    for name, summary in methods.items():
        title = words.printable(f"Method {name}")
        texts += [f"{title}\n{'=' * len(title)}"] if len(methods) > 1 else []
        texts.append(_text(summary, shares_state))
    print("\n\n".join(texts))
