"""DPO from the logits, with a frozen reference model, under a share of its peak without a limit."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import zerograph
from benchmarks import contenders, measure
from benchmarks.contenders import Setting, Step
from benchmarks.workloads import IGNORED, Batch

SHARE_OF_FREE_PEAK = 0.6
_BETA = 0.1


def compare(model: str | None, setting: Setting, rounds: int) -> dict[str, Any]:
    """Step zerograph with and without the limit, and the expert with checkpointing, in turn."""
    if setting.workload.batch % 2:
        raise SystemExit("The rows of 'preferences' come in pairs. Give an even --batch.")
    free_peak = measure.Runner("zerograph", model, setting, None, build).peak_after(2)
    limit = int(SHARE_OF_FREE_PEAK * free_peak)
    checkpointing = replace(setting.workload, checkpointing=True)
    cases = {
        "zerograph": ("zerograph", replace(setting, options={"memory_limit": limit})),
        "zerograph, no limit": ("zerograph", setting),
        "fsdp2-expert": ("fsdp2-expert", replace(setting, workload=checkpointing)),
    }
    runners = {
        case: measure.runner_for(name, model, own, None, build)
        for case, (name, own) in cases.items()
    }
    results = measure.in_turn(runners, rounds)
    results["zerograph"] |= {"limit_bytes": limit, "plan": runners["zerograph"].plan()}
    return results


def build(name: str, policy: Any, setting: Setting) -> Step:
    """Shard the policy and a frozen copy of it alike, and return the step."""
    reference = copy.deepcopy(policy).requires_grad_(False).eval()
    for model in (policy, reference):
        if name == "zerograph":
            zerograph.compile(model, zerograph.Config(**contenders.zerograph_config(setting)))
        else:
            contenders.shard_with_fsdp2(name, model, setting)
    optimizer = contenders.adamw(policy.parameters())

    def step(batches: list[Batch]) -> Tensor:
        (batch,) = batches
        loss = dpo_loss(policy, reference, batch["input_ids"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step if name == "zerograph" else contenders.compiling_checkpoints(step)


def dpo_loss(policy: Any, reference: Any, ids: Tensor) -> Tensor:
    """The first half of the rows are chosen. A rejected row has its chosen row's prompt."""
    pairs, prompt = len(ids) // 2, ids.shape[1] // 2
    ids = torch.cat([ids[:pairs, :prompt].repeat(2, 1), ids[:, prompt:]], dim=1)
    targets = functional.pad(ids[:, prompt:], (prompt - 1, 1), value=IGNORED).flatten()

    def log_probabilities(model: Any) -> Tensor:
        logits = model(input_ids=ids).logits.flatten(0, 1).float()
        return -functional.cross_entropy(logits, targets, reduction="none").view_as(ids).sum(1)

    ours = log_probabilities(policy)
    with torch.no_grad():
        theirs = log_probabilities(reference)
    chosen, rejected = (ours - theirs).chunk(2)
    return -functional.logsigmoid(_BETA * (chosen - rejected)).mean()
