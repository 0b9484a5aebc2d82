"""What `zerograph schedule` predicts, beside the bytes on the wire and the allocator's peak."""

import json
from pathlib import Path
from typing import Any

from benchmarks.contenders import Setting, zerograph_config
from benchmarks.sizes import as_folder
from benchmarks.workloads import model_config
from zerograph import cli


def compare(
    model: str | None, setting: Setting, ranks: int, measured: dict[str, Any]
) -> dict[str, tuple[float, float]]:
    """For each figure, the prediction and the measurement."""
    workload = setting.workload
    with as_folder(model_config(model, workload.shape)) as folder:
        config = Path(folder, "zerograph.json")
        config.write_text(json.dumps({"zerograph": zerograph_config(setting)}))
        flags = {
            "--config": config,
            "--world-size": workload.fake_ranks or ranks,
            "--batch": workload.batch,
            "--seq": workload.sequence,
            "--micro-steps": workload.micro_steps,
            "--device": setting.device.type,
        }
        words = ["schedule", folder, *(f"{flag}={value}" for flag, value in flags.items())]
        step = cli.explain_offline(cli.parse_arguments(words)).to_dict()
    return {
        "sent": (step["traffic"]["sent_bytes_per_step"], measured.get("sent_bytes", 0)),
        "peak": (step["memory"]["peak_bytes"], measured["peak_tensor_bytes"]),
    }
