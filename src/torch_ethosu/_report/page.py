"""The report as one HTML page. Every text from the model passes through ``escape``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from torch_ethosu._report import plots, words
from torch_ethosu._report.data import LayerAccuracy, Report
from torch_ethosu._support import plural

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8881; --quiet: #6b7280; }
@media (prefers-color-scheme: dark) { :root { --quiet: #a3aab8; } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: auto; padding: 24px; }
h1 { font-size: 24px; margin: 0 0 16px; } h2 { font-size: 19px; margin: 36px 0 8px; }
.method { margin: 48px 0 0; }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 12px; }
.cards div { background: var(--faint); border-radius: 8px; padding: 12px; color: var(--quiet); }
.cards b { display: block; font-size: 23px; color: CanvasText; }
.warning { border-left: 4px solid #d97706; background: #d977061c; padding: 10px 14px; }
.table { overflow-x: auto; margin-top: 16px; }
table { border-collapse: collapse; width: 100%; font-size: 14px; }
th, td { padding: 4px 14px 4px 0; border-bottom: 1px solid var(--line); text-align: left;
  vertical-align: top; }
th, figcaption, summary, .note { color: var(--quiet); } summary { cursor: pointer; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
figure { margin: 16px 0; } svg path { stroke: var(--line); }
svg text { fill: var(--quiet); font-size: 12px; text-anchor: end; } svg .x { text-anchor: middle; }
.plain { fill: #3b82c4; } .marked { fill: #d97706; } rect:hover { opacity: .7; }
"""
_OPEN_UP_TO = 30  # rows
_PLOT_CEILING_DB = 80  # an exact layer would flatten all the others


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = (' class="number"' if side == ">" else "" for side in alignment)
        pairs = zip(kinds, cells, strict=False)
        texts = (f"<{tag}{kind}>{escape(words.printable(cell))}</{tag}>" for kind, cell in pairs)
        return f"<tr>{''.join(texts)}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="table"><table>{line("th", header) if header else ""}{body}</table></div>'


def _folded(table: str, rows: int, noun: str) -> str:
    state = " open" if rows <= _OPEN_UP_TO else ""
    return f"<details{state}><summary>{plural.count(rows, noun)}</summary>{table}</details>"


def _cards(report: Report) -> str:
    cards = [(str(sum(each.count for each in report.fallbacks)), "operators on the CPU")]
    if report.system:
        sizes = [(each.size, escape(each.memory)) for each in report.totals]
        sizes = sizes or [(report.memory.sram_peak, "SRAM peak"), (report.memory.flash, "flash")]
        timed = {f"{escape(name)}, ": each for name, each in report.methods.items()} or {"": report}
        cards[:0] = [
            *(
                (words.duration(x.milliseconds), f"{n}{x.cycles:,} cycles")
                for n, x in timed.items()
            ),
            *((words.size(size), name) for size, name in sizes),
        ]
    measured = [each.accuracy for each in (report, *report.methods.values())]
    outputs = [output for each in measured if each for output in each.outputs]
    if figures := [each.sqnr_db for each in outputs if each.sqnr_db is not None]:
        cards.append((f"{min(figures):.1f} dB", "SQNR, worst output"))
    return f'<div class="cards">{"".join(f"<div><b>{a}</b>{b}</div>" for a, b in cards)}</div>'


def _fallbacks(report: Report) -> list[str]:
    rows = (
        (e.operator, str(e.count), words.module_name(e.module), e.source, e.reason, e.advice)
        for e in report.fallbacks
    )
    header = ("Operator", "Times", "Module", "Source", "Why", "What to try")
    return ["<h2>On the CPU</h2>", _table(header, rows, "<><<<<")]


def _cpu_steps(report: Report) -> list[str]:
    rows = (
        (str(index + 1), each.operator, words.size(each.size))
        for index, each in enumerate(report.cpu_steps)
    )
    return [
        "<h2>CPU steps</h2>",
        '<p class="note">In the order that they run. The cycles leave them out.</p>',
        _folded(_table(("#", "Step", "Writes"), rows, "><>"), len(report.cpu_steps), "step"),
    ]


def _modules(report: Report) -> list[str]:
    modules = report.modules
    names = [words.layer_name(each.module, "".join(each.operators[:1])) for each in modules]
    slowest = max(range(len(modules)), key=lambda index: modules[index].cycles)
    fullest = max(range(len(modules)), key=lambda index: modules[index].sram_peak)
    rows = (
        (
            str(index + 1),
            words.module_name(each.module),
            ", ".join(map(words.operator_name, each.operators)),
            words.short_source(each.source),
            f"{each.cycles:,}",
            f"{each.cycles / max(report.cycles, 1):.1%}",
            words.duration(each.milliseconds),
            words.size(each.sram_peak),
            words.bound(each),
            each.advice,
        )
        for index, each in enumerate(modules)
    )
    header = ("#", "Module", "Operators", "Source", "Cycles", "Share", "Time", "SRAM")
    return [
        "<h2>Speed and memory, by module</h2>",
        plots.bars(
            f"Cycles. The most are in {names[slowest]}",
            [each.cycles for each in modules],
            names,
            "{:,.0f}".format,
        ),
        plots.bars(
            f"SRAM in use. Its peak, in orange, is in {names[fullest]}",
            [each.sram_peak / 1024 for each in modules],
            names,
            "{:,.5g} KiB".format,
            [each.sram_peak == modules[fullest].sram_peak for each in modules],
        ),
        _folded(
            _table((*header, "Bound", "What would help"), rows, "><<<>>>>><"),
            len(modules),
            "module",
        ),
    ]


def _layers(layers: list[LayerAccuracy]) -> list[str]:
    names, wide = (
        [words.layer_name(each.module, each.operator) for each in layers],
        [each.bits > 8 for each in layers],
    )
    noisiest = max(range(len(layers)), key=lambda index: layers[index].noise_share)
    rows = (
        (
            str(index + 1),
            words.module_name(each.module),
            words.operator_name(each.operator),
            words.short_source(each.source),
            str(each.bits),
            f"{each.sqnr_db:.1f} dB",
            f"{each.noise_share:.1%}",
        )
        for index, each in enumerate(layers)
    )
    header = ("#", "Module", "Operator", "Source", "Bits", "SQNR", "Share of noise")
    return [
        "<h2>Accuracy, by layer</h2>",
        '<p class="note">From command streams on the emulator. 16-bit layers are orange.</p>',
        plots.bars(
            "SQNR against the float model, with all error so far",
            [min(each.sqnr_db, _PLOT_CEILING_DB) for each in layers],
            names,
            "{:.3g} dB".format,
            wide,
        ),
        plots.bars(
            f"Each layer's own share of the worst output's noise. The largest is {names[noisiest]}",
            [100 * each.noise_share for each in layers],
            names,
            "{:.3g}%".format,
            wide,
        ),
        _folded(_table(header, rows, "><<<>>>"), len(layers), "layer"),
    ]


def _details(report: Report) -> list[str]:
    """Returns one method's fallbacks, CPU steps, modules and layers."""
    return [
        *(_fallbacks(report) if report.fallbacks else ()),
        *(_cpu_steps(report) if report.cpu_steps else ()),
        *(_modules(report) if report.modules else ()),
        *(_layers(layers) if (layers := report.accuracy and report.accuracy.layers) else ()),
    ]


def render(report: Report) -> str:
    title = f"Compiled for {escape(report.chip or report.target)}"
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
        _cards(report),
        *(f'<p class="warning">{escape(warning)}</p>' for warning in report.warnings),
        _table((), words.overview(report), "<<"),
        *(() if report.methods else _details(report)),
    ]
    for name, method in report.methods.items():
        parts.append(f'<h1 class="method">Method {escape(words.printable(name))}</h1>')
        parts += [_table((), words.method_overview(method), "<<"), *_details(method)]
    return "\n".join([*parts, "</html>\n"])
