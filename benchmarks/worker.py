"""One rank of one measurement. `launch` starts it with a job in JSON."""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import measure
from benchmarks.contenders import Setting
from benchmarks.launch import HOST_MEMORY
from benchmarks.workloads import Workload


def join(device_type: str, fake_ranks: int | None = None) -> torch.device:
    """Start the process group from torchrun's variables, and return this rank's device."""
    if fake_ranks:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=fake_ranks)
        return torch.device("cuda:0" if device_type == "cuda" else "cpu")
    if device_type == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        rendezvous = os.environ.get("BENCHMARK_RENDEZVOUS")
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)
        return torch.device("cpu")
    if device_type == HOST_MEMORY:
        dist.init_process_group("nccl")
        return torch.device("cuda", 0)
    cards = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards)
    torch.cuda.set_device(device)
    # NCCL refuses two ranks on one card.
    dist.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= cards else "gloo")
    return device


def run(job: dict[str, Any], device: torch.device) -> Any:
    def module(name: str) -> Any:
        # What a measurement does not need must not add to its memory.
        return importlib.import_module(f"benchmarks.{name}")

    model, rounds, workload = job["model"], job.get("rounds"), Workload(**job["workload"])
    setting = Setting(workload, device, job["bf16"])
    match job["measure"]:
        case "speed":
            return measure.speed(job["contenders"], model, setting, rounds, job["isolated"])
        case "limits":
            return module("limits").curve(model, setting, rounds)
        case "limit-start":
            return module("limits").first_step(model, setting, job["limit"])
        case "limit-planning":
            return module("limits").planning(model, setting)
        case "preferences":
            return module("preferences").compare(model, setting, rounds)
        case "longest":
            return module("limits").longest_sequence(job["contender"], model, setting)
        case "one-length":
            return module("limits").at_one_length(model, setting)
        case "limit-speed":
            return module("limits").beside_the_leanest(model, setting, rounds)
        case "link":
            return module("rates").link(device, rounds)
        case "memory":
            return measure.resident_memory(job["contender"], model, setting, steps=6)
        case "traffic":
            return measure.traffic(model, setting)
        case "window":
            window = module("window")
            return {mode: window.peak_in_model_sizes(mode, device) for mode in window.MODES}
        case "latency":
            return module("negotiation").latency()
        case "negotiation":
            return module("negotiation").cost(model, setting, rounds)
        case "agreement" | "convergence":
            return module(job["measure"]).compare(device)
        case "kernels":
            return module("update").kernels(device)
        case "update":
            return module("update").whole_step(model, setting, rounds)
        case "muon":
            return module("muon").compare(model, setting, rounds)
        case "nodes":
            return module("nodes").compare(model, workload, rounds)
        case "generation":
            return module("generation").cost(model, setting, rounds)
        case "offload":
            return module("offload").speed(model, setting, rounds, job["folder"])
        case "offload-memory":
            return module("offload").resident(model, setting, job["contender"], job["folder"])
        case "checkpoint":
            return module("checkpoint").cost(model, rounds, job["folder"])
        case "soak":
            return module("soak").growth(job["folder"])
        case "startup":
            return module("startup").ten_steps(job["contender"], model, setting)
        case "scale":
            return module("scale").training(model, setting, job["times"], rounds)
        case "planning":
            return module("scale").planning(model, setting, rounds)
        case "zenflow":
            return module("offload").zenflow(model, setting)


def main() -> None:
    job = json.loads(sys.argv[1])
    device = join(job["device"], job["workload"]["fake_ranks"])
    result = run(job, device)
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    measure.meet(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
