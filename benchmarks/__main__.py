"""Measures zerograph beside FSDP2 and DeepSpeed, and writes a table, JSON and a chart.

Run by itself, it starts the ranks on this machine. Under torchrun, on any number of nodes, it
measures speed and memory on the ranks that it is given.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import limits, nodes, offload, prediction, report, scale, startup, worker
from benchmarks.contenders import CONTENDERS, NO_COMMUNICATION, Setting, available, suits
from benchmarks.launch import HOST_MEMORY, can_isolate, launch
from benchmarks.workloads import DEFAULT_WORKLOADS, SPEED_WORKLOADS, WORKLOADS, Workload

ON_CPUS = (
    *("speed", "traffic", "window", "prediction", "negotiation", "update", "muon", "agreement"),
    *("generation", "nodes", "offload", "offload-memory", "zenflow", "checkpoint", "limits"),
)
ON_GPUS = ("speed", "prediction", "update", "muon", "kernels", "generation", "offload", "zenflow")
MEASURES = (*ON_CPUS, "memory", "kernels", "convergence", "soak", "startup", "scale", "longest")
MEASURES += "one-length", "limit-speed"
MEASURES += "limit-overhead", "preferences"  # the last is the second half of "limits"


def _contender(name: str) -> str:
    """Published commands have the name `limit` for the step without communication."""
    return NO_COMMUNICATION if name == "limit" else name


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--model", help="a Hugging Face causal model's name or folder; only its config is read")
    add("--device", choices=("cpu", "cuda", HOST_MEMORY), default="cpu")
    add("--ranks", type=int, help="default: 2 on CPUs, else one for each GPU")
    add("--bf16", action="store_true", help="compute in bf16, with fp32 masters")
    add("--batch", type=int, help="the micro-batch, in place of each workload's")
    add("--seq", type=int, help="the sequence length, in place of each workload's")
    add("--rounds", type=int, default=9, help="timed steps for each contender")
    add("--workloads", nargs="+", choices=SPEED_WORKLOADS, default=DEFAULT_WORKLOADS)
    add("--contenders", nargs="+", type=_contender, choices=CONTENDERS, default=list(CONTENDERS))
    add("--measure", nargs="+", choices=MEASURES, help="default: by the device")
    add("--nvme-path", default=tempfile.gettempdir(), help="for offload's files and checkpoints")
    add("--out", type=Path, default=Path("results"), help="the folder for the JSON and the chart")
    arguments = parser.parse_args()
    for name in ("ranks", "batch", "seq", "rounds"):
        if getattr(arguments, name) is not None and getattr(arguments, name) < 1:
            parser.error(f"--{name} must be 1 or more")
    if arguments.device == HOST_MEMORY and arguments.measure != ["one-length"]:
        parser.error(f"--device {HOST_MEMORY} has no speed, and takes only --measure one-length")
    return arguments


def describe_setup(arguments: argparse.Namespace, ranks: int) -> dict[str, Any]:
    packages = ["torch", "transformers"] + ["deepspeed"] * available("deepspeed")
    on_gpu = arguments.device == "cuda"
    return {
        "model": arguments.model or "Llama, in each workload's shape",
        "device": arguments.device,
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else f"{os.cpu_count()} {platform.machine()} cores",
        "ranks": ranks,
        "precision": "bf16" if arguments.bf16 else "fp32",
        "versions": {name: importlib.metadata.version(name) for name in packages},
    }


def note(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)


def measure_all(arguments: argparse.Namespace, model: str | None) -> Iterator[dict[str, Any]]:
    """Yield all results so far after each measurement."""
    in_place = "RANK" in os.environ
    on_cpu = arguments.device == "cpu"
    device = worker.join(arguments.device) if in_place else None
    ranks = arguments.ranks or (torch.cuda.device_count() if arguments.device == "cuda" else 2)
    ranks = dist.get_world_size() if in_place else ranks
    measures = arguments.measure or (ON_CPUS if on_cpu else ON_GPUS)
    measures = ["speed"] if in_place else measures
    names = [name for name in CONTENDERS if name in arguments.contenders and available(name)]
    for name in set(arguments.contenders) - set(names):
        note(f"Leaving out {name}, which is not installed.")

    def sized(name: str) -> Workload:
        own = WORKLOADS[name]
        batch, sequence = arguments.batch or own.batch, arguments.seq or own.sequence
        return dataclasses.replace(own, batch=batch, sequence=sequence)

    def run(measure: str, name: str, ranks: int = ranks, **job: Any) -> Any:
        note(f"Measuring {measure}: {job.get('contender', name)}")
        workload = sized(name)
        job = {
            "measure": measure,
            "workload": dataclasses.asdict(workload),
            "model": model,
            "device": arguments.device,
            "bf16": arguments.bf16,
            "rounds": arguments.rounds,
            "folder": os.path.abspath(arguments.nvme_path),
            **job,
        }
        if device is not None:
            return worker.run({**job, "isolated": False}, device)
        between_hosts = nodes.RATE if measure == "nodes" else None
        return launch(job, 1 if workload.fake_ranks else ranks, workload.link, between_hosts)

    results: dict[str, Any] = {"setup": describe_setup(arguments, ranks), "speed": {}}
    for name in arguments.workloads:
        workload = sized(name)
        # A prediction is compared with the run that measures speed, or with one of its own.
        has_plans = workload.tp_size * workload.ep_size > 1
        predicts = "prediction" in measures and not (has_plans or workload.padded)
        predicts = predicts and workload.sp_size == 1
        chosen = [n for n in names if suits(n, workload)] if "speed" in measures else ["zerograph"]
        if not predicts and "speed" not in measures:
            continue
        if workload.link and (in_place or not on_cpu or not can_isolate(workload.link)):
            note(f"Leaving out {name}, which needs CPU ranks in a network namespace.")
            continue
        if workload.fake_ranks and in_place:
            note(f"Leaving out {name}, which needs a process of its own.")
            continue
        if has_plans and (arguments.bf16 or (ranks < 4 and not on_cpu)):
            note(f"Leaving out {name}, which needs four ranks and fp32.")
            continue
        if ranks % workload.sp_size or workload.sequence % workload.sp_size:
            note(f"Leaving out {name}, where {workload.sp_size} must divide the ranks and --seq.")
            continue
        timings = run("speed", name, max(ranks, 4) if has_plans else ranks, contenders=chosen)
        # Fake collectives leave other ranks' weights undefined.
        tolerance = None if workload.fake_ranks else 2e-2 if arguments.bf16 else 1e-4
        results["speed"][name] = report.compare(timings, tolerance)
        yield results
        if predicts and "zerograph" in timings:
            setting = Setting(workload, torch.device(arguments.device), arguments.bf16)
            if NO_COMMUNICATION in timings and ranks > 1 and "link" not in results:
                results["link"] = run("link", "single")
            figures = prediction.compare(model, setting, ranks, timings, results.get("link"))
            results.setdefault("prediction", {})[name] = figures
            yield results
    for measure in measures:
        if measure not in ("speed", "prediction"):
            results |= measure_part(measure, run, arguments, names, ranks)
            yield results


def measure_part(
    measure: str, run: Callable[..., Any], arguments: argparse.Namespace, names: Any, ranks: int
) -> dict[str, Any]:
    """The entries that one measurement adds to the results."""
    on_cpu = arguments.device == "cpu"
    if measure in ("traffic", "nodes") and not (on_cpu and can_isolate()):
        note(f"Leaving out {measure}, which needs CPU ranks in a network namespace.")
        return {}
    match measure:
        case "memory":
            peers = [
                n for n in names if n != NO_COMMUNICATION and suits(n, WORKLOADS["accumulate"])
            ]
            peaks = {name: run("memory", "accumulate", contender=name) for name in peers}
            return {"peak_resident_bytes": peaks}
        case "limits":
            curve = report.compare(run("limits", "long"), None)["contenders"]
            return {"limits": curve} | measure_part("preferences", run, arguments, names, ranks)
        case "preferences":
            # Its loss is a difference of long sums, which keeps their rounding errors.
            return {measure: report.compare(run(measure, measure), 0.1 if arguments.bf16 else 2e-3)}
        case "limit-overhead":
            return {"limit_overhead": limits.overhead(run)}
        case "longest":
            cases = [case for case, (kind, _) in limits.SEQUENCE_CASES.items() if kind in names]
            return {"longest": {case: run("longest", "long", contender=case) for case in cases}}
        case "one-length":
            found = run(measure, "long")
            return {"one_length": {"zerograph": found.pop("figures")}, "one_length_run": found}
        case "limit-speed":
            return {"limit_speed": report.compare(run(measure, "long"), None)["contenders"]}
        case "traffic":
            return {"model_sizes_sent": run("traffic", "single")}
        case "window":
            return {"peak_in_model_sizes": run("window", "single", ranks=4)}
        case "negotiation" | "muon" if ranks == 1:
            note(f"Leaving out {measure}, which needs several ranks.")
            return {}
        case "muon":
            return {measure: run(measure, "narrow" if on_cpu else "1b")}
        case "negotiation":
            chosen = [n for n in arguments.workloads if n in ("accumulate", "single", "spare")]
            sizes = (2, 4, 8) if on_cpu else ()
            return {
                "negotiation": {name: run("negotiation", name) for name in chosen},
                "latency": {size: run("latency", "single", ranks=size) for size in sizes},
            }
        case "nodes":
            timings = run("nodes", "few-tokens", ranks=4)
            return {"nodes": report.compare(timings, None, base="hpZ")["contenders"]}
        case "offload":
            found = run("offload", "accumulate")
            timings = report.compare(found["contenders"], None, "no offload")["contenders"]
            return {"offload": timings, "disk": found["figures"]}
        case "offload-memory":
            resident = functools.partial(run, "offload-memory", "accumulate", frees=True)
            return {"offload_memory": {case: resident(contender=case) for case in offload.RESIDENT}}
        case "startup":
            return {measure: startup.compare(names, functools.partial(run, measure, measure))}
        case "scale":
            by_size = scale.by_size(functools.partial(run, "scale", "single"))
            return {"scale": by_size, "planning": run("planning", "single", ranks=1)}
        case "checkpoint" | "soak":
            return {measure: run(measure, "single", frees=True)}
        case "convergence":
            return {measure: run(measure, "single", needs_hub=True)}
        case "kernels":
            return {measure: run(measure, "single", ranks=1)}
        case "agreement" if not available("deepspeed"):
            note("Leaving out agreement, which needs DeepSpeed.")
            return {}
    return {measure: run(measure, "single")}


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        note("Skipping the GPU benchmark: torch finds no GPU.")
        return
    reports = os.environ.get("RANK", "0") == "0"
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model:
            from transformers import AutoConfig

            # The ranks may have no network, so they read a copy.
            try:
                AutoConfig.from_pretrained(arguments.model).save_pretrained(folder)
            except (OSError, ValueError) as error:
                raise SystemExit(f"Cannot read the model '{arguments.model}': {error}") from None
        for results in measure_all(arguments, folder if arguments.model else None):
            if reports:
                arguments.out.mkdir(parents=True, exist_ok=True)
                (arguments.out / "benchmark.json").write_text(json.dumps(results, indent=1) + "\n")
    if dist.is_initialized():
        dist.destroy_process_group()
    if not reports or not results:
        return
    report.print_tables(results)
    report.draw_chart(results, arguments.out / "benchmark.png")
    if "limits" in results:
        limits.draw_curve(results["limits"], arguments.out / "limits.png")
    note(f"Wrote the results to {arguments.out}/")
    summaries = *results["speed"].values(), results.get("preferences", {})
    if not all(summary.get("losses_agree", True) for summary in summaries):
        raise SystemExit("The contenders' losses disagree, so the timings compare different work.")
    for workload, summary in results["speed"].items():
        for name, result in summary["contenders"].items():
            if result.get("graphs_while_timed"):
                raise SystemExit(f"In {workload}, {name} compiled during a timed step.")
    for case in results.get("one_length", {}).values():
        if case["peak (MiB)"] * limits.MIB > limits.SEQUENCE_LIMIT:
            raise SystemExit(f"At {case['tokens']} tokens, a step has passed the limit.")
    if not results.get("muon", {}).get("weights_agree", True):
        raise SystemExit("The two Muons' weights differ, so the timings compare different work.")
    if any(max(case["gaps"].values()) > 1e-4 for case in results.get("agreement", {}).values()):
        raise SystemExit("The program's figures on DeepSpeed and on zerograph differ by over 1e-4.")


if __name__ == "__main__":
    main()
