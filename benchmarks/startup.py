"""The time to the tenth step with changing lengths, with an empty compiler cache and a full one."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks import measure
from benchmarks.contenders import Setting

STEPS = 10
_EXPERT = "expert"
# Its first batch has the workload's whole length, which zerograph takes for a fixed one.
_ROUND = "zerograph, round first length"
# Each case has its contender, and the fields of zerograph's config that are no defaults.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    _EXPERT: ("fsdp2-expert", {}),
    "zerograph": ("zerograph", {}),
    _ROUND: ("zerograph", {}),
    "zerograph, memory_limit": ("zerograph", {"memory_limit": "260MiB"}),
    "zerograph, padding_free": ("zerograph", {"padding_free": True}),
}
_TOTAL = "to the tenth step"


def ten_steps(case: str, model_name: str | None, setting: Setting) -> dict[str, float]:
    """Wrap the model and take the steps, which must be the first of their process."""
    name, options = CASES[case]
    # On padded rows, the contender would switch both fields on.
    options = {"padding_free": False, "prefix_sharing": False, **options}
    before = _cpu_seconds()
    runner = measure.Runner(name, model_name, replace(setting, options=options))
    for step in range(STEPS):
        workload = replace(setting.workload, changing=step > 0 or case != _ROUND)
        runner.setting = replace(runner.setting, workload=workload)
        runner.step()
    first, second, *rest = runner.seconds
    return {
        _TOTAL: runner.wrapping_seconds + sum(runner.seconds),
        "first step": runner.wrapping_seconds + first,
        "second step": second,
        "the other eight": sum(rest),
        "a rank's CPU time": _cpu_seconds() - before,
        "graphs": measure.largest(sum(runner.compiled_graphs)),
    }


def _cpu_seconds() -> float:
    """That of this process, and of the compilers that it has waited for."""
    return sum(os.times()[:4])


def compare(names: Sequence[str], launch: Callable[..., Any]) -> dict[str, dict[str, float]]:
    """Launch each case of these contenders twice on one new cache, and return their figures."""
    found = {}
    for case in (case for case, (name, _) in CASES.items() if name in names):
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                found[case, cache] = launch(contender=case, cache=folder)
    for (_, cache), figures in found.items():
        if (_EXPERT, cache) in found:
            figures["over the expert"] = figures[_TOTAL] / found[_EXPERT, cache][_TOTAL]
    return {
        f"{case}, {cache}": {name: round(value, 2) for name, value in figures.items()}
        for (case, cache), figures in found.items()
    }
