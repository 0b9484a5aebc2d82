"""Ratios from the raw timings, and the table and the chart that show them."""

import statistics
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.contenders import DEFAULTS, EXPERTS, NO_COMMUNICATION, PEERS

CPU_NOTE = "CPU figures. Of the peers, only the experts have zerograph's gloo transport."
_FURTHER = {
    "nodes": "two hosts, with what one sends to the other",
    "offload": "offload",
    "limits": "long, under memory limits",
    "limit_speed": "long rows in 512 MiB",
}
_FIGURES = {
    "longest": "the longest sequence in 512 MiB",
    "one_length": "two steps under a limit of 512 MiB",
    "link": "bytes a second and seconds of a collective",
    "generation": "unwrap_model_for_generation",
    "disk": "direct I/O",
    "offload_memory": "resident bytes of a rank",
    "zenflow": "a step's copies to and from the host",
    "checkpoint": "checkpoints with Adam's state",
    "convergence": "losses of a fine-tune",
    "soak": "a long run, on the rank where each grew most",
    "limit_overhead": "what a memory limit adds",
    "startup": "ten steps with changing lengths, with compile (s)",
    "scale": "ten times the model",
    "planning": "planning, by world size (s)",
}


def compare(
    results: dict[str, Any], tolerance: float | None, base: str = "zerograph"
) -> dict[str, Any]:
    """Add the medians of the per-round ratios to `base`, and compare losses if asked to."""
    summary: dict[str, Any] = {"contenders": results}
    for result in results.values():
        result["median_seconds"] = statistics.median(result["seconds"])
        if "tokens_a_rank" in result:
            result["tokens_a_second"] = result["tokens_a_rank"] / result["median_seconds"]
    ours = results.get(base)
    if ours is None:
        return summary
    for result in results.values():
        ratios = [a / b for a, b in zip(result["seconds"], ours["seconds"], strict=True)]
        result["ratio"] = statistics.median(ratios)
        result["ratio_range"] = [min(ratios), max(ratios)]
        if "peak_tensor_bytes" in result:
            result["peak_ratio"] = result["peak_tensor_bytes"] / ours["peak_tensor_bytes"]
    peers = [name for name in results if name in PEERS]
    if peers:
        fastest = min(peers, key=lambda name: results[name]["ratio"])
        summary |= {"fastest_peer": fastest, "speedup": results[fastest]["ratio"]}
    checked = peers + [DEFAULTS] * (DEFAULTS in results)
    if checked and tolerance is not None:
        gaps = [
            abs(theirs / own - 1)
            for name in checked
            for theirs, own in zip(results[name]["losses"], ours["losses"], strict=True)
        ]
        agree = all(gap <= tolerance for gap in gaps)
        summary |= {"largest_loss_gap": max(gaps), "losses_agree": agree}
    if NO_COMMUNICATION in results:
        summary["share_of_no_communication"] = results[NO_COMMUNICATION]["ratio"]
    return summary


def print_tables(report: dict[str, Any]) -> None:
    console = Console(width=max(110, Console().width))
    further = {title: {"contenders": report[k]} for k, title in _FURTHER.items() if k in report}
    if "preferences" in report:
        further["preferences, beside the expert with checkpointing"] = report["preferences"]
    for name, summary in (report["speed"] | further).items():
        columns = "contender", "step (s)", "tokens/s", "ratio", "range", "sent", "peak (MiB)"
        columns += ("peak ratio", "memory_limit")
        rows = [
            (
                "no communication" if contender == NO_COMMUNICATION else contender,
                f"{result['median_seconds']:.3f}",
                f"{result['tokens_a_second']:.0f}",
                f"{result['ratio']:.2f}" if "ratio" in result else "",
                "{:.2f}-{:.2f}".format(*result["ratio_range"]) if "ratio" in result else "",
                f"{result['model_sizes_sent']:.2f}" if "model_sizes_sent" in result else "",
                f"{result['peak_tensor_bytes'] / 2**20:.0f}",
                f"{result['peak_ratio']:.2f}" if "peak_ratio" in result else "",
                f"{result['limit_bytes'] / 2**20:.0f}" if result.get("limit_bytes") else "",
            )
            for contender, result in summary["contenders"].items()
        ]
        console.print(_table(name, columns, rows))
        if "speedup" in summary:
            console.print(f"{summary['speedup']:.2f}x the fastest peer, {summary['fastest_peer']}.")
        if "largest_loss_gap" in summary:
            console.print(f"Losses differ by at most {summary['largest_loss_gap']:.1e}.\n")
    if memory := report.get("peak_resident_bytes"):
        leanest = min((memory[name] for name in memory if name in PEERS), default=None)
        rows = [
            (name, f"{peak / 2**20:.0f}", f"{peak / leanest:.2f}" if leanest else "")
            for name, peak in memory.items()
        ]
        console.print(
            _table("peak resident memory", ("contender", "MiB", "of the leanest peer"), rows)
        )
    for key, title in (
        ("model_sizes_sent", "sent by a rank in one step"),
        ("peak_in_model_sizes", "peak of 16 blocks on 4 ranks"),
    ):
        if key in report:
            rows = [(name, f"{value:.3f}") for name, value in report[key].items()]
            console.print(_table(title, ("case", "in model sizes"), rows))
    if predictions := report.get("prediction"):
        rows = [
            (name, figure, f"{ours:.2f}", f"{real:.2f}", f"{ours / real - 1:+.1%}")
            for name, figures in predictions.items()
            for figure, (ours, real) in figures.items()
            if real
        ]
        columns = "workload", "figure", "predicted", "measured", "error"
        console.print(_table("zerograph schedule against a run", columns, rows))
    if costs := report.get("negotiation"):
        rows = [
            (
                name,
                f"{cost['negotiations']:.0f}",
                f"{cost['share_of_step']:.2%}",
                f"{cost['share_waiting']:.2%}",
                f"{cost['slowdown']:+.1%} ± {cost['slowdown_error']:.1%}",
            )
            for name, cost in costs.items()
        ]
        columns = (
            "workload",
            "in a step",
            "own time",
            "wait for the last rank",
            "step, against none",
        )
        console.print(_table("negotiations", columns, rows))
    if latency := report.get("latency"):
        rows = [(str(n), *(f"{s * 1e3:.2f}" for s in both.values())) for n, both in latency.items()]
        console.print(_table("latency (ms)", ("ranks", "negotiation", "all-reduce"), rows))
    if update := report.get("update"):
        rows = [(n, f"{r['seconds'] * 1e3:.1f}", f"{r['ratio']:.2f}") for n, r in update.items()]
        console.print(_table("clipping and AdamW", ("contender", "step (ms)", "ratio"), rows))
    if muon := report.get("muon"):
        rows = [
            (
                name,
                f"{result['seconds']:.3f}",
                f"{result['ratio']:.2f}",
                f"{result['sent_bytes'] / 2**20:.2f}",
                str(result["matrices"]),
            )
            for name, result in muon["contenders"].items()
        ]
        columns = "contender", "step (s)", "ratio", "sent (MiB)", "matrices"
        console.print(_table("Muon, on the busiest rank", columns, rows))
        console.print(f"The weights {'are equal' if muon['weights_agree'] else 'differ'}.\n")
    for key, title in _FIGURES.items():
        if cases := report.get(key):
            cases = {n: v if isinstance(v, dict) else {"": v} for n, v in cases.items()}
            rows = [(name, *map(_figure, own.values())) for name, own in cases.items()]
            console.print(_table(title, ("", *next(iter(cases.values()))), rows))
    if kernels := report.get("kernels"):
        rows = [
            (name, f"{rate['bytes_a_second'] / 1e9:.0f}", f"{rate['share_of_copy']:.0%}")
            for name, rate in kernels.items()
        ]
        console.print(_table("kernels", ("kernel", "GB/s", "of a copy"), rows))
    if agreement := report.get("agreement"):
        figures = "loss", "norm", "lr"
        rows = [
            (
                name,
                case["scheduler"],
                str(case["clipped_steps"]),
                *(f"{case['gaps'][f]:.1e}" if f in case["gaps"] else "" for f in figures),
            )
            for name, case in agreement.items()
        ]
        columns = "case", "scheduler", "clipped steps", *figures
        console.print(_table("largest relative difference from DeepSpeed", columns, rows))
    if report["setup"]["device"] == "cpu":
        console.print(CPU_NOTE)


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1e5 else f"{value:.5g}"


def _table(title: str, columns: tuple[str, ...], rows: list[Any]) -> Table:
    shown = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    table = Table(title=title, min_width=len(title) + 4)
    for i in shown:
        table.add_column(columns[i], justify="right" if i else "left", no_wrap=not i)
    for row in rows:
        table.add_row(*(row[i] for i in shown))
    return table


def draw_chart(report: dict[str, Any], path: Path) -> None:
    """For each workload, each contender's step time beside its peak of tensors."""
    from matplotlib.figure import Figure

    if not (workloads := report["speed"]):
        return
    columns = min(3, len(workloads))
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(max(7, 4.6 * columns), 0.4 + 2.1 * rows), layout="constrained")
    colours = {"zerograph": "#1f6feb", **dict.fromkeys(EXPERTS, "#57606a")}
    panels = figure.subfigures(rows, columns, squeeze=False).flat
    for panel, (name, summary) in zip(panels, workloads.items(), strict=False):
        results = {c: r for c, r in summary["contenders"].items() if c != NO_COMMUNICATION}
        seconds = [result["median_seconds"] for result in results.values()]
        peaks = [result["peak_tensor_bytes"] / 2**20 for result in results.values()]
        shades = [colours.get(contender, "#afb8c1") for contender in results]
        left, right = panel.subplots(1, 2, sharey=True)
        for axes, values, unit in ((left, seconds, "seconds a step"), (right, peaks, "peak MiB")):
            bars = axes.barh(list(results), values, color=shades)
            axes.bar_label(bars, fmt="%.0f" if min(values, default=0) > 50 else "%.2f", padding=2)
            axes.set(xlabel=unit, xticks=[], xlim=(0, 1.45 * max(values, default=1)))
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        left.invert_yaxis()
        panel.suptitle(name, fontweight="bold")
    setup = report["setup"]
    note = CPU_NOTE if setup["device"] == "cpu" else setup["hardware"]
    figure.supxlabel(f"Stage 3, {setup['ranks']} ranks. Lower is better. {note}", fontsize=9)
    figure.savefig(path, dpi=110)
