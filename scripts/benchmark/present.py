"""The benchmark's results as Markdown tables and as a chart."""

from __future__ import annotations

import io
import statistics
from collections.abc import Iterator
from typing import Any

#: By target, model and route.
Results = dict[str, dict[str, dict[str, dict[str, Any]]]]
_COLUMNS = {
    "cycles": "Cycles (k)",
    "commands": "Commands",
    "sram": "SRAM (kB)",
    "flash": "Flash (kB)",
    "sqnr_db": "SQNR (dB)",
    "seconds": "Compile (s)",
}


def _cell(record: dict[str, Any], key: str) -> str:
    if "error" in record or key not in record:
        return "fails" if "error" in record else "-"
    if key == "agreement":
        return f"{record[key]:.1%}"
    if key in ("sqnr_db", "seconds"):
        return f"{record[key]:.1f}"
    number = record[key] / (1 if key == "commands" else 1000)
    return f"{number:,.0f}" if key == "commands" or number >= 100 else f"{number:.1f}"


def gains(
    models: dict[str, dict[str, dict[str, Any]]], key: str, route: str = "one-call"
) -> dict[str, float]:
    """Returns the incumbent's figure divided by this route's, for each model that both run."""
    pairs = {
        name: (routes.get("incumbent", {}), routes.get(route, {}))
        for name, routes in models.items()
    }
    return {
        name: a[key] / b[key]
        for name, (a, b) in pairs.items()
        if all(r.get(key) and "error" not in r for r in (a, b))
    }


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _tables(target: str, models: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    yield f"### {target}\n"
    yield _row("Model", *_COLUMNS.values())
    yield _row("---", *["---:"] * len(_COLUMNS))
    for name, routes in models.items():
        records = [routes.get(route, {}) for route in ("one-call", "incumbent")]
        cells = [" / ".join(_cell(each, key) for each in records) for key in _COLUMNS]
        marks = "".join(
            mark for mark, each in zip("*†", records, strict=True) if each.get("cpu_operators")
        )
        yield _row(name + marks.replace("*", "\\*"), *cells)
    for title, route in (("**Gain**", "one-call"), ("Gain of the three objects", "ours")):
        means = [gains(models, key, route) if key != "sqnr_db" else {} for key in _COLUMNS]
        if any(means):
            cells = [f"{statistics.geometric_mean(m.values()):.2f}x" if m else "" for m in means]
            yield _row(title, *cells)
    if reference := {name: routes for name, routes in models.items() if "tflite" in routes}:
        keys = list(_COLUMNS)[:4]
        yield "\n" + _row("Ours / TFLite route", *map(_COLUMNS.__getitem__, keys))
        yield _row("---", *["---:"] * len(keys))
        for name, routes in reference.items():
            yield _row(
                name,
                *(
                    " / ".join(_cell(routes.get(r, {}), key) for r in ("one-call", "tflite"))
                    for key in keys
                ),
            )
    judged = {n: r for n, r in models.items() if any("agreement" in x for x in r.values())}
    if judged:
        yield "\n" + _row("Agreement with float", "`compile`", "Three objects", "Incumbent")
        yield _row("---", *["---:"] * 3)
        for name, routes in judged.items():
            found = (routes.get(route, {}) for route in ("one-call", "ours", "incumbent"))
            yield _row(name, *(_cell(each, "agreement") for each in found))
    yield ""


def as_markdown(results: Results) -> str:
    """Returns the Markdown tables of every target."""
    legend = (
        "Cells are ours, by `compile`, / the incumbent's. "
        "Operators stay on the CPU in ours (\\*) or the incumbent's (†).\n"
    )
    return "\n".join(
        [legend, *(line for target, models in results.items() for line in _tables(target, models))]
    )


def as_chart(results: Results) -> bytes:
    """Returns an SVG chart of the gain in cycles."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6 * len(results), 4.2), layout="constrained")
    for axes, (target, models) in zip(
        figure.subplots(1, len(results), squeeze=False, sharex=True)[0],
        results.items(),
        strict=True,
    ):
        ranked = dict(sorted(gains(models, "cycles").items(), key=lambda item: item[1]))
        axes.bar_label(
            axes.barh(list(ranked), list(ranked.values()), color="#3b78b4"), fmt="%.2f", padding=3
        )
        axes.axvline(1, color="#444444", linewidth=1)
        axes.set(title=target, xlabel="times fewer cycles than the incumbent")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ethosu"}):
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()
