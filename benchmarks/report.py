"""Benchmark results as Markdown tables and a chart."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.cases import RATIOS, WORKS

# By work and case: each run's figures, or the reason why there are none.
Results = dict[str, dict[str, Any]]
_NOTES = {
    "input_wait": "input wait {:.1%}",
    "share": "{:.0%} of the step's own rate",
    "differing": "{:,.0f} weights differ from an unbroken run's",
    "flops": "{:,.0f} operations a pixel at most, by XLA's count for a TPU",
    "main_cpu": "the main process's CPU is {:.1%} of the workers'",
    "step": "beyond the {:.2g} s of any logging step",
}


def _median(runs: Any, figure: str) -> float | None:
    if not isinstance(runs, list) or figure not in runs[0]:
        return None
    return statistics.median(run[figure] for run in runs)


def _short(number: float) -> str:
    for size, unit in ((1e6, " M"), (1e3, " k")):
        if number >= size:
            return f"{number / size:.3g}{unit}"
    return f"{number:.0f}"


def _line(name: str, runs: Any) -> str:
    if isinstance(runs, str):
        return f"| {name} | {runs} | | | |"
    speed, rate = " | ", _median(runs, "rate")
    if rate and "step" not in runs[0]:
        low, high = (_short(pick(run["rate"] for run in runs)) for pick in (min, max))
        speed = f"{_short(rate)} | {low} to {high}"
    seconds = _median(runs, "first") or _median(runs, "seconds")
    time = "" if seconds is None else f"{seconds:.3g}"
    notes = [text.format(_median(runs, key)) for key, text in _NOTES.items() if key in runs[0]]
    name += "".join(f" ({note})" for note in notes)
    return f"| {name} | {speed} | {time} | {_median(runs, 'memory'):.0f} |"


def tables(results: Results) -> str:
    """The ratios, then every case's medians and spread."""
    words = {"rate": "examples/s", "first": "time to first batch", "memory": "peak memory"}
    words["seconds"] = "seconds"
    lines = ["| work | ours | against | figure | times better |", "|---|---|---|---|---|"]
    for work, ours, peer, figure in RATIOS:
        a, b = (_median(results.get(work, {}).get(name), figure) for name in (ours, peer))
        if a and b:
            ratio = a / b if figure == "rate" else b / a
            lines.append(
                f"| {WORKS[work].title} | {ours} | {peer} | {words[figure]} | {ratio:.3g} |"
            )
    lines += ["", "| pipeline | examples/s | range | seconds | peak MB |", "|---|---|---|---|---|"]
    for work, cases in results.items():
        lines.append(f"| **{WORKS[work].title}** | | | | |")
        lines += [_line(name, runs) for name, runs in cases.items()]
    return "\n".join(lines) + "\n"


def chart(results: Results, path: Path) -> None:
    """One panel of bars for each work, with whiskers from the slowest run to the fastest."""
    from matplotlib.figure import Figure

    hidden = ("control", "plans", "save", "device-resume")
    shown = {work: cases for work, cases in results.items() if work not in hidden}
    if not shown:
        return
    heights = [len(cases) + 0.6 for cases in shown.values()]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.45 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (work, cases) in zip(panels, shown.items(), strict=True):
        for y, (name, runs) in enumerate(cases.items()):
            rate = _median(runs, "rate")
            rates = [run["rate"] for run in runs] if rate else [0]
            panel.barh(y, rate or 0, color="#1f6fb2" if "jaxdata" in name else "#b4b4b4")
            panel.plot([min(rates), max(rates)], [y, y], color="black", linewidth=0.8)
            panel.text(
                max(rates), y, f" {_short(rate) if rate else runs[:40]}", va="center", size=8
            )
        panel.set_title(f"{WORKS[work].title} (examples/s)", loc="left", size=10)
        panel.set_yticks(range(len(cases)), list(cases), size=8)
        panel.set(xticks=[], xlim=(0, panel.get_xlim()[1] * 1.08), ylim=(len(cases) - 0.4, -0.6))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
