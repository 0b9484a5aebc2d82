"""What `zerograph schedule` predicts, beside the bytes on the wire, the peak and the time."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks.contenders import NO_COMMUNICATION, Setting, zerograph_config
from benchmarks.sizes import as_folder
from benchmarks.workloads import LORA_RANK, model_config
from zerograph import cli
from zerograph.analysis.explanation import Explanation
from zerograph.quantities import parse_bandwidth


def compare(
    model: str | None,
    setting: Setting,
    ranks: int,
    timings: dict[str, Any],
    link: dict[str, float] | None,
) -> dict[str, tuple[float, float]]:
    """For each figure, the prediction and the measurement. The time needs measured rates."""
    explanation, measured = explain(model, setting, ranks), timings["zerograph"]
    step = explanation.to_dict()
    figures = {
        "sent (MiB)": (step["traffic"]["sent_bytes_per_step"], measured.get("sent_bytes", 0)),
        "peak (MiB)": (step["memory"]["peak_bytes"], measured["peak_tensor_bytes"]),
    }
    figures = {name: (ours / 2**20, real / 2**20) for name, (ours, real) in figures.items()}
    if link is not None and NO_COMMUNICATION in timings:
        flops = step["time"]["compute_seconds"] * step["assumes"]["flops"]
        # That contender runs the same compute, and no collective.
        rates = {**link, "flops": flops / timings[NO_COMMUNICATION]["median_seconds"]}
        if setting.workload.link:
            rates["inter_node_bandwidth"] = parse_bandwidth(setting.workload.link) / ranks
        rates["transfers_use_cores"] = setting.device.type == "cpu"
        given = dataclasses.replace(explanation.assumptions, **rates)
        time = dataclasses.replace(explanation, assumptions=given).to_dict()["time"]
        figures["step (s)"] = time["step_seconds"], measured["median_seconds"]
    return figures


def explain(model: str | None, setting: Setting, ranks: int) -> Explanation:
    workload = setting.workload
    with as_folder(model_config(model, workload.shape)) as folder:
        config = Path(folder, "zerograph.json")
        config.write_text(json.dumps({"zerograph": zerograph_config(setting)}))
        flags = {
            "--config": config,
            "--world-size": workload.fake_ranks or ranks,
            "--ranks-per-node": workload.link and 1,
            "--batch": workload.batch,
            "--seq": workload.sequence,
            "--micro-steps": workload.micro_steps,
            "--device": setting.device.type,
            "--lora": workload.lora and LORA_RANK,
        }
        words = ["schedule", folder, *(f"{flag}={value}" for flag, value in flags.items() if value)]
        words += ["--gradient-checkpointing"] * workload.checkpointing
        words += ["--by-layer"] * workload.by_layer
        return cli.explain_offline(cli.parse_arguments(words))
