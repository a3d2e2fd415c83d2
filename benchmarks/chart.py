"""Draws the figures that compare.py wrote to FILE.json as FILE.svg, and tabulates them as FILE.md."""

import argparse
import json
import math
import statistics
from html import escape
from pathlib import Path
from typing import Any

Report = dict[str, Any]

FIGURES = {
    "step_ms": "Step (ms)",
    "cold_s": "First call, cold (s)",
    "warm_s": "First call, warm (s)",
    "saved_mb": "Saved for backward (MB)",
    "peak_mb": "Peak memory (MB)",
}

# Middle tones, which show against white and against black. The page's theme may not be the system's.
COLOURS = {"torch.compile": "#d9822b", "frozen": "#a371f7", "onnxruntime": "#3fa45b", "tracecomp": "#2f81f7"}
INK = "#767d86"
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 760, 190, 90, 76, 28
BAR, ROW_GAP = 13, 10


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def setting(report: Report) -> str:
    return f"{report['hardware']}; torch {report['torch']}; {report['dtype']}; scale {report['scale']}"


def ratio(report: Report, figure: str, above: str, below: str) -> float | None:
    """The geometric mean over the rows; for memory, which can be zero in a row, the ratio of totals."""
    pairs = [(row[above][figure], row[below][figure]) for row in report["rows"].values()]
    if any(None in pair for pair in pairs):
        return None
    if figure.endswith("_mb"):
        total_above, total_below = map(sum, zip(*pairs))
        return total_above / total_below if total_below > 0 else None
    return statistics.geometric_mean(a / b for a, b in pairs)


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def summary_table(report: Report) -> str:
    peers = [name for name in report["compilers"] if name != "tracecomp"]
    rows = []
    for figure, title in FIGURES.items():
        ratios = (ratio(report, figure, peer, "tracecomp") for peer in peers)
        rows.append([title.split(" (")[0], *("-" if r is None else f"{r:.2f}x" for r in ratios)])
    return table(["Above 1, tracecomp is ahead", *(f"{peer} / tracecomp" for peer in peers)], rows)


def figures_table(report: Report) -> str:
    rows = []
    for name, row in report["rows"].items():
        cells = (" / ".join(number(row[c][figure]) for c in report["compilers"]) for figure in FIGURES)
        rows.append([name, *cells])
    return table(["Workload", *FIGURES.values()], rows)


def limit_table(report: Report) -> str:
    rows = []
    for name, row in report["rows"].items():
        megabytes, milliseconds = row["limit"]["least_mb"], row["limit"]["step_ms"]
        distances = (f"{row[c]['step_ms'] / milliseconds:.1f}x" for c in report["compilers"])
        rows.append([name, *map(number, (megabytes, megabytes / milliseconds, milliseconds)), *distances])
    header = ["Workload", "Least traffic (MB)", "Copy (GB/s)", "Limit (ms)"]
    return table(header + [f"{compiler} / limit" for compiler in report["compilers"]], rows)


def markdown_tables(report: Report) -> str:
    parts = [f"{setting(report)}.", summary_table(report)]
    parts += [f"Each cell is {' / '.join(report['compilers'])}.", figures_table(report)]
    if all("limit" in row for row in report["rows"].values()):
        parts.append(limit_table(report))
    for name, row in report["rows"].items():
        parts += [f"{name}, {c}: {fault}." for c in report["compilers"] for fault in row[c]["faults"]]
    return "\n\n".join(parts)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR - 2}" rx="2" fill="{colour}"/>'


def svg_chart(report: Report) -> str:
    """Bars of each compiler's speed as a multiple of eager mode's."""
    compilers = [name for name in report["compilers"] if name != "eager"]
    speeds = {
        name: {c: row["eager"]["step_ms"] / row[c]["step_ms"] for c in compilers}
        for name, row in report["rows"].items()
    }
    speeds["geometric mean"] = {c: ratio(report, "step_ms", "eager", c) or math.nan for c in compilers}
    unit = (WIDTH - LEFT - RIGHT) / max(1, *(speed for row in speeds.values() for speed in row.values()))
    row_height = BAR * len(compilers) + ROW_GAP
    end = TOP + row_height * len(speeds)

    title = f"{report['group'].capitalize()}: speed as a multiple of eager mode's (longer is faster)"
    parts = [f"<title>{escape(title)}</title>", text(8, 20, title, 'font-size="15" font-weight="600"')]
    parts.append(text(8, 39, setting(report)))
    for place, compiler in enumerate(compilers):
        x = LEFT + 130 * place
        parts += [box(x, 52, BAR - 2, COLOURS[compiler]), text(x + 17, 62, compiler)]
    baseline = f'd="M{LEFT + unit:.1f} {TOP - 4}V{end}" stroke="{INK}" stroke-dasharray="3 3" opacity="0.6"'
    parts += [f"<path {baseline}/>", text(LEFT + unit, end + 15, "eager mode", 'text-anchor="middle"')]

    for place, (name, row) in enumerate(speeds.items()):
        top, measured = TOP + place * row_height, report["rows"].get(name)
        style = 'text-anchor="end"' + ("" if measured else ' font-weight="600"')
        parts.append(text(LEFT - 10, top + BAR * len(compilers) / 2 + 3, name, style))
        for bar, (compiler, speed) in enumerate(row.items()):
            y = top + bar * BAR
            label = f"{speed:.2f}x" + (" (invalid)" if measured and measured[compiler]["faults"] else "")
            parts.append(box(LEFT, y, speed * unit, COLOURS[compiler]))
            parts.append(text(LEFT + speed * unit + 5, y + 10, label, 'font-size="11"'))

    size = f'width="{WIDTH}" height="{end + BOTTOM}" viewBox="0 0 {WIDTH} {end + BOTTOM}"'
    font = f'font-family="system-ui, sans-serif" font-size="12" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>', *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, metavar="FILE.json")
    path = parser.parse_args().figures
    try:
        report = json.loads(path.read_text())
        outputs = {".svg": svg_chart(report), ".md": markdown_tables(report)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {path} as figures from compare.py: {error!r}")
    for suffix, content in outputs.items():
        path.with_suffix(suffix).write_text(content + "\n")
        print(f"Wrote {path.with_suffix(suffix)}")


if __name__ == "__main__":
    main()
