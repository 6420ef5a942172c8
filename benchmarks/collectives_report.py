"""The table and the plot of collectives.py."""

from pathlib import Path
from typing import Any

from collectives_cases import GLOO, MEMORY_LIMIT, MPI, OURS, TARGETS, Case

from pgcomm._cli.options import format_size

Results = dict[Case, dict[str, float]]  # seconds for one call, by contender


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 1 if seconds < 1e-4 else 0}f}"


def ratio(ours: float, theirs: float) -> str:
    return f"1/{theirs / ours:.0f}" if theirs / ours >= 10 else f"{ours / theirs:.2f}"


def verdict(case: Case, times: dict[str, float]) -> str:
    if case not in TARGETS:
        return ""
    target, met = f"{TARGETS[case]:g}", times[OURS] <= TARGETS[case] * times[case.peer]
    if case.busy:
        target, met = f"{target}, and under gloo", met and times[OURS] < times[GLOO]
    return target if met else f"{target} (missed)"


def cells(case: Case, times: dict[str, float]) -> dict[str, str]:
    other_dtype = case.peer == MPI and case.dtype.endswith("float16")
    return {
        "operation": case.title,
        "ranks": str(case.ranks),
        "size": format_size(case.nbytes) if case.nbytes else "",
        "pgcomm (µs)": microseconds(times[OURS]),
        "peer": case.peer + ", float32" * other_dtype,
        "peer (µs)": microseconds(times[case.peer]),
        "pgcomm / peer": ratio(times[OURS], times[case.peer]),
        "at most": verdict(case, times),
        "gloo (µs)": microseconds(times[GLOO]) if GLOO in times else "",
        "pgcomm / gloo": ratio(times[OURS], times[GLOO]) if GLOO in times else "",
        "memory limit (µs)": microseconds(times[MEMORY_LIMIT]) if MEMORY_LIMIT in times else "",
    }


def progress(case: Case, times: dict[str, float]) -> str:
    row = cells(case, times)
    what = f"{case.title}, {case.ranks} ranks, {row['size']}".rstrip(", ")
    return f"{what}: {row['pgcomm (µs)']} µs, {row['pgcomm / peer']} of {row['peer']}"


def table(results: Results) -> str:
    rows = [cells(case, times) for case, times in results.items()]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    rule = ["---" if column in ("operation", "peer") else "---:" for column in header]
    lines = [header, rule, *([row[column] for column in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results, path: Path) -> None:
    """Time against size, with a panel for each operation and group size that has enough sizes."""
    from matplotlib.figure import Figure

    styles: dict[str, dict[str, Any]] = {
        OURS: {"color": "#0072b2", "marker": "o", "linewidth": 2.5},
        GLOO: {"color": "#d55e00", "marker": "s"},
        MPI: {"color": "#009e73", "marker": "^"},
        MEMORY_LIMIT: {"color": "gray", "linestyle": ":"},
    }
    by_panel: dict[tuple[str, int], list[Case]] = {}
    for case in sorted(results, key=lambda case: case.nbytes):
        if case.nbytes:
            by_panel.setdefault((case.title, case.ranks), []).append(case)
    panels = {panel: cases for panel, cases in by_panel.items() if len(cases) > 3} or by_panel
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.4 * lines), layout="constrained")
    for number, ((title, ranks), shown) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(lines, columns, number)
        for name, style in styles.items():
            if points := [
                (case.nbytes, results[case][name] * 1e6) for case in shown if name in results[case]
            ]:
                axes.loglog(*zip(*points, strict=True), label=name, markersize=4, **style)
        sizes = [case.nbytes for case in shown][:: -(-len(shown) // 7)]
        axes.set_xticks(sizes, [format_size(size) for size in sizes])
        axes.minorticks_off()
        axes.set(title=f"{title}, {ranks} ranks", xlabel="size", ylabel="µs per call (lower is better)")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=90)
