"""Has the real DeepSpeed write `deepspeed_samples/`, on CPUs. It needs a C++ compiler.

    python -m tests.checkpoints.make_deepspeed_samples

Beside each checkpoint, `expected.json` has what DeepSpeed itself reports at the save, and after it
has gone on training.
"""

import enum
import json
import os
import shutil
import sys

import torch

from tests.checkpoints.moved_job import CASES, SAMPLES, Net
from tests.launching import torchrun


class Phase(enum.Enum):
    TUNING = "tuning"


class Settings(dict):
    pass


def report(engine, deepspeed):
    weights = {}
    for name, parameter in engine.module.named_parameters():
        master = deepspeed.utils.safe_get_full_fp32_param(parameter)
        if parameter.requires_grad:
            weights[name] = (parameter if master is None else master).detach().float().flatten()
    return {
        # Nine digits identify an fp32 number.
        "weights": {n: [float(f"{x:.9g}") for x in w.tolist()] for n, w in weights.items()},
        "lr": engine.get_lr()[0],
        "loss_scale": loss_scale_of(engine),
        "counters": [engine.global_steps, engine.skipped_steps],
    }


def loss_scale_of(engine):
    return engine.optimizer.cur_scale if engine.fp16_enabled() else 1


def make(name, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed asks for fast fp16 kernels, which few CPUs have. torch's slow ones do here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    case = CASES[name]
    engine = case.start(deepspeed, Net())
    case.train(engine)
    client_state = {"epoch": 7, "seen": torch.arange(3), "own": Settings(phase=Phase.TUNING)}
    engine.save_checkpoint(
        folder, client_state=client_state, exclude_frozen_parameters=case.exclude_frozen
    )
    expected = {"saved": report(engine, deepspeed)}
    case.train(engine)
    expected["later"] = report(engine, deepspeed)
    case.train(engine, steps=1)
    expected["later"]["next_loss_scale"] = loss_scale_of(engine)
    if engine.global_rank == 0:
        (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
        # DeepSpeed copies scripts of its own there.
        for script in folder.glob("*.py"):
            script.unlink()


if __name__ == "__main__":
    names = sys.argv[1:] or list(CASES)
    if "RANK" in os.environ:
        for name in names:
            make(name, SAMPLES / name)
    else:
        for name in names:
            shutil.rmtree(SAMPLES / name, ignore_errors=True)
        for ranks in sorted({CASES[name].ranks for name in names}):
            own = [name for name in names if CASES[name].ranks == ranks]
            torchrun(
                ranks, "-m", __spec__.name, *own, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo"
            )
