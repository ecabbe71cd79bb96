"""A report as tables, JSON and a plot."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .results import Report


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.2f}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "time_to_first_token": ("first ms", lambda seconds: f"{1000 * seconds:.0f}"),
    "time_per_token": ("ms/token", _milliseconds),
    "tokens_per_second": ("tokens/s", "{:.1f}".format),
    "time_per_round": ("ms/round", _milliseconds),
    "acceptance_length": ("accept", "{:.2f}".format),
    "drafts_per_round": ("drafts", "{:.1f}".format),
    "peak_bytes": ("peak GB", lambda size: f"{size / 1e9:.1f}"),
    "bandwidth_share": ("bandwidth", "{:.0%}".format),
    "agreement": ("tokens", str),
}


def as_text(report: Report) -> str:
    settings, rows = report.settings, [report.figures(result) for result in report.results]
    facts = [settings["model"], settings["quantization"] or settings["dtype"], settings["hardware"]]
    lines = [", ".join([*facts, f"reads {report.bandwidth / 1e9:.0f} GB/s"])]
    if report.random_weights:
        lines.append("Random weights, with acceptance forced: only the times mean anything.")
    for point in dict.fromkeys((row["concurrency"], row["context"]) for row in rows):
        own = [row for row in rows if (row["concurrency"], row["context"]) == point]
        keys = [key for key in _COLUMNS if any(row[key] is not None for row in own)]
        cells = [
            [row["name"], *("" if row[key] is None else _COLUMNS[key][1](row[key]) for key in keys)] for row in own
        ]
        lines += [
            "",
            *table(["concurrency {}, context {}".format(*point), *(_COLUMNS[key][0] for key in keys)], cells),
        ]
        if staged := [row for row in own if row["stages"]]:
            cells = [[row["name"], *map(_milliseconds, row["stages"].values())] for row in staged]
            lines += ["", *table(["ms by stage", *staged[0]["stages"]], cells)]
        if accepting := [row for row in own if row["acceptance_by_position"]]:
            cells = [
                [row["name"], *(f"{share:.0%}" for share in row["acceptance_by_position"][:12])] for row in accepting
            ]
            lines += ["", *table(["accepted by position", *map(str, range(1, max(map(len, cells))))], cells)]
    return "\n".join(lines) + "\n"


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    rows = [row + [""] * (len(header) - len(row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join([row[0].ljust(max(widths[0], 28)), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]


def write_json(report: Report, path: Path) -> None:
    results = [report.figures(result) for result in report.results]
    path.write_text(json.dumps({**report.settings, "bandwidth": report.bandwidth, "results": results}, indent=2) + "\n")


def write_plot(report: Report, path: Path) -> None:
    """One group of bars for each point of the sweep."""
    from matplotlib.figure import Figure

    rows = [report.figures(result) for result in report.results]
    names, points = (
        list(dict.fromkeys(keys)) for keys in zip(*((x["name"], (x["concurrency"], x["context"])) for x in rows))
    )
    panels = {"time_per_token": ("ms a token, for one request", 1000), "tokens_per_second": ("tokens/s in all", 1)}
    panels = {"time_per_round": ("ms a round", 1000)} if report.random_weights else panels
    figure = Figure(figsize=(max(7, 1.9 * len(points)), 3.2 * len(panels)), layout="constrained")
    for axes, (key, (label, scale)) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items()):
        for index, name in enumerate(names):
            own = [row for row in rows if row["name"] == name and row[key]]
            offset, width = (index + 0.5) / len(names) * 0.85 - 0.425, 0.85 / len(names)
            places = [points.index((row["concurrency"], row["context"])) + offset for row in own]
            bars = axes.bar(places, [scale * row[key] for row in own], width, label=name, color=f"C{index}")
            axes.bar_label(bars, fmt=lambda value: f"{value:.{int(value < 100)}f}", fontsize=7)
        axes.set_xticks(range(len(points)), [f"concurrency {count}\ncontext {context}" for count, context in points])
        axes.set_ylabel(label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False, fontsize=8
    )
    figure.suptitle(f"{report.settings['model']} on {report.settings['hardware']}", fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)
