"""Draw the benchmark's chart.

    tensorhop bench --json > speed.json
    python benches/chart.py speed.json speed.svg

The output's suffix chooses its format. It has no background, and its colours suit light and dark
pages alike.
"""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

INK, OURS, PEER, FLOOR = "#7d8590", "#e8710a", "#4c8dd6", "#9aa0a6"
OUR_LABELS = {
    "tensorhop": "tensorhop.Queue, NumPy",
    "tensorhop-torch": "tensorhop.Queue, torch",
    "drop-in": "tensorhop.multiprocessing",
    "born-shared": "tensorhop.empty, no copy",
}
LABELS = {
    **OUR_LABELS,
    "stdlib": "multiprocessing.Queue",
    "stdlib-pipe": "multiprocessing.Pipe",
    "iceoryx2": "iceoryx2, polling",
    "one-copy": "one thread's copy alone",
}


def duration(microseconds: float) -> str:
    value, unit = (microseconds / 1000, "ms") if microseconds >= 999.5 else (microseconds, "µs")
    return f"{value:.{1 if value < 9.95 else 0}f} {unit}"


def rate(per_second: float) -> str:
    scale, prefix = next(
        (pair for pair in ((1e6, "M"), (1e3, "k")) if per_second >= 0.9995 * pair[0]), (1, "")
    )
    return f"{per_second / scale:.{1 if per_second / scale < 9.95 else 0}f}{prefix}"


ROWS = (
    ("latency_us", "Round trip (lower is better)", duration),
    ("messages_per_second", "Messages a second (higher is better)", rate),
)


def draw(report: dict) -> Figure:
    results = {(each["transport"], each["workload"]): each for each in report["results"]}
    transports = list(dict.fromkeys(transport for transport, _ in results))
    workloads = list(dict.fromkeys(workload for _, workload in results))
    figure = Figure((2 + 1.6 * len(workloads), 1.6 + 0.4 * len(transports)), layout="constrained")
    for panel, (key, title, text) in zip(figure.subfigures(len(ROWS)), ROWS, strict=True):
        panel.suptitle(title, fontweight="bold", fontsize=11)
        (row,) = panel.subplots(1, len(workloads), sharey=True, squeeze=False)
        for axes, workload in zip(row, workloads, strict=True):
            values = [results[name, workload].get(key) for name in transports]
            measured = [value for value in values if value] or [1]
            # Dots, because on a logarithmic axis a bar's length depends on where it starts.
            left, right = min(measured) / 2, max(measured) * 2
            axes.set(xscale="log", xlim=(left, right * (right / left) ** 0.5), title=workload)
            for place, (name, value) in enumerate(zip(transports, values, strict=True)):
                colour = OURS if name in OUR_LABELS else FLOOR if name == "one-copy" else PEER
                if value:
                    axes.plot([left, value], [place, place], color=colour, lw=0.8, alpha=0.5)
                    axes.plot(value, place, "o", color=colour, ms=5.5)
                label = text(value) if value else "failed"
                axes.annotate(
                    label,
                    (value or left, place),
                    (6, -0.5),
                    textcoords="offset points",
                    va="center",
                )
            axes.xaxis.set_visible(False)
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].set_yticks(range(len(transports)), [LABELS.get(name, name) for name in transports])
        row[0].set_ylim(len(transports) - 0.4, -0.6)
    machine = report["machine"]
    figure.supxlabel(
        f"Logarithmic scales. Tensors on {report['device']}; {machine['cpu']}, "
        f"{machine['cores']} cores.",
        fontsize=8,
        parse_math=False,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the output of `tensorhop bench --json`.")
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    colours = ("text.color", "axes.edgecolor", "axes.labelcolor", "ytick.color")
    # The salt, and the lack of a date, make the same figures give the same file.
    style = {"font.size": 9, "axes.titlesize": 10, "svg.hashsalt": "tensorhop"}
    with mpl.rc_context({**style, **dict.fromkeys(colours, INK), "figure.facecolor": "none"}):
        figure = draw(json.loads(options.report.read_text()))
        figure.savefig(options.chart, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
