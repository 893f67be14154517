"""The report for a terminal: the first things to know, on about one screen."""

from __future__ import annotations

import textwrap

from torch_ethosu._report import words
from torch_ethosu._report.data import LayerAccuracy, ModuleCost, Report
from torch_ethosu._support import plural

_MOST_ROWS, _MOST_ADVICE = 10, 3
_WIDTH, _WIDEST = 100, 32


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        words.printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _heading(title: str, total: int, noun: str) -> list[str]:
    if total > _MOST_ROWS:
        title += f" ({_MOST_ROWS} of {plural.count(total, noun)})"
    return ["", title]


def _modules(report: Report) -> list[str]:
    """Returns the table of the slowest modules."""
    rows = [("module", "operator", "source", "cycles", "share", "time", "SRAM", "bound")]
    slowest = sorted(report.modules, key=lambda each: -each.cycles)[:_MOST_ROWS]
    for each in slowest:
        operators = ", ".join(map(words.operator_name, each.operators))
        rows.append(
            (
                words.module_name(each.module),
                operators if len(operators) <= _WIDEST else f"{operators[: _WIDEST - 3]}...",
                words.short_source(each.source),
                f"{each.cycles:,}",
                f"{each.cycles / max(report.cycles, 1):.0%}",
                words.duration(each.milliseconds),
                words.size(each.sram_peak),
                words.bound(each),
            )
        )
    heading = _heading("Slowest modules", len(report.modules), "operator")
    return heading + words.columns(rows, "<<<>>>><", "  ") + _advice(slowest)


def _advice(modules: list[ModuleCost]) -> list[str]:
    """Returns what would make these modules faster, once for all that it applies to."""
    names: dict[str, list[str]] = {}
    for each in filter(lambda each: each.advice, modules):
        names.setdefault(each.advice, []).append(words.layer_name(each.module, each.operators[0]))
    lines = ["", "What would help"] if names else []
    for advice, (first, *others) in list(names.items())[:_MOST_ADVICE]:
        more = f" and {len(others)} more" if others else ""
        lines += _wrapped(f"{first}{more}: {advice}", "  ")
    return lines


def _layers(layers: list[LayerAccuracy]) -> list[str]:
    """Returns the table of the noisiest layers, in the order that they run."""
    worst = sorted(range(len(layers)), key=lambda i: -layers[i].noise_share)[:_MOST_ROWS]
    rows = [("module", "operator", "source", "bits", "SQNR", "share of noise")]
    rows += [
        (
            words.module_name(each.module),
            words.operator_name(each.operator),
            words.short_source(each.source),
            str(each.bits),
            f"{each.sqnr_db:.1f} dB",
            f"{each.noise_share:.0%}",
        )
        for each in map(layers.__getitem__, sorted(worst))
    ]
    return _heading("Noisiest layers", len(layers), "layer") + words.columns(rows, "<<<>>>", "  ")


def _details(report: Report) -> list[str]:
    """Returns one method's modules, layers, CPU steps and fallbacks."""
    lines = []
    if report.modules:
        lines += _modules(report)
    if report.accuracy and report.accuracy.layers:
        lines += _layers(report.accuracy.layers)
    if report.cpu_steps:
        rows = [("step", "calls", "writes"), *words.cpu_steps(report.cpu_steps)]
        lines += ["", "CPU steps, which the cycles leave out", *words.columns(rows, "<>>", "  ")]
    if report.fallbacks:
        lines += ["", "On the CPU"]
    for each in report.fallbacks:
        times = f" ({each.count} times)" if each.count > 1 else ""
        where = f" at {each.source}" if each.source else ""
        title = f"  {each.operator}{times} in {words.module_name(each.module)}{where}"
        lines += [words.printable(title), *_wrapped(f"Why: {each.reason}", "    ")]
        lines += _wrapped(f"Try: {each.advice}", "    ")
    return lines


def render(report: Report) -> str:
    """Returns the report as text."""
    lines = words.columns(words.overview(report), "<<")
    lines += [] if report.methods else _details(report)
    for name, method in report.methods.items():
        title = words.printable(f"Method {name}")
        lines += ["", title, "=" * len(title), *words.columns(words.method_overview(method), "<<")]
        lines += _details(method)
    for warning in report.warnings:
        lines += ["", *_wrapped(f"Warning: {warning}", "")]
    return "\n".join(lines)
