"""Draws the output of the yardstick, or of pytorch/compare.py, as an SVG: chart.py < results > chart.svg."""

import json
import re
import sys
from html import escape

ROW = re.compile(r"(\S+)\.csv +(\S+) +warm_ns/op +(\S+) .* after_8_passes (\S+)")
ALLOCATORS = {
    "ours": ("gpurt", "#1a7f37"),
    "async": ("Driver pool", "#8c959f"),
    "torch": ("PyTorch", "#d1570f"),
    "torch-expandable": ("PyTorch, expandable", "#e8b04b"),
    "rmm-pool": ("RMM pool", "#6f5bd0"),
    "rmm-arena": ("RMM arena", "#3f8fd2"),
}
JOB_ALLOCATORS = {"gpurt": "ours", "default": "torch", "expandable": "torch-expandable"}
TRACE_PANELS = (("Nanoseconds an operation, warm", "{:.0f}"), ("Memory held / peak live", "{:.2f}"))
JOB_PANELS = (("Peak GiB, seen by NVML", "{:.2f}"), ("Milliseconds a step", "{:.1f}"))
LEFT, TOP, PANEL, BAR, GAP = 120, 70, 380, 13, 14

Results = dict[str, dict[str, tuple[float, float]]]


def read_traces(text: str) -> Results:
    """Time and memory, by trace and then by allocator."""
    results: Results = {}
    for trace, allocator, time, held in ROW.findall(text):
        if allocator in ALLOCATORS:
            results.setdefault(trace, {})[allocator] = (float(time), float(held))
    return results


def read_jobs(text: str) -> Results:
    """Memory and time, by job and then by allocator."""
    return {
        job: {
            JOB_ALLOCATORS[name]: (run["peak_bytes"] / 2**30, run["step_ms"])
            for name, run in runs.items()
        }
        for job, runs in json.loads(text).items()
    }


def label(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def draw(results: Results, panels: tuple[tuple[str, str], ...]) -> str:
    present = {allocator for row in results.values() for allocator in row}
    allocators = {key: style for key, style in ALLOCATORS.items() if key in present}
    group = BAR * len(allocators) + GAP
    width, height = LEFT + 2 * PANEL, TOP + group * len(results)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    x = LEFT
    for name, colour in allocators.values():
        parts += [bar(x, 12, BAR, colour), label(x + BAR + 5, 22, name)]
        x += 7 * len(name) + 40
    for panel, (title, form) in enumerate(panels):
        x = LEFT + panel * PANEL
        most = max(figures[panel] for trace in results.values() for figures in trace.values())
        parts.append(label(x, TOP - 12, f"{title} (less is better)", 'font-weight="bold"'))
        for row, trace in enumerate(results.values()):
            for place, (allocator, (_, colour)) in enumerate(allocators.items()):
                if allocator in trace:
                    value, y = trace[allocator][panel], TOP + row * group + place * BAR
                    length = value / most * (PANEL - 60)
                    parts.append(bar(x, y, length, colour))
                    parts.append(label(x + length + 4, y + 10, form.format(value)))
    for row, name in enumerate(results):
        parts.append(label(LEFT - 10, TOP + (row + 0.45) * group, name, 'text-anchor="end"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
            'font-family="sans-serif" font-size="12" fill="#1f2328">',
            *parts,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    given = sys.stdin.read()
    is_json = given.startswith("{")
    found = read_jobs(given) if is_json else read_traces(given)
    if not found:
        sys.exit("chart.py: standard input has no row of the yardstick")
    print(draw(found, JOB_PANELS if is_json else TRACE_PANELS))
